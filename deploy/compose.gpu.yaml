# WORKERS=3 docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
#
# Compose cannot give each replica its own card. So every process sees them all, and takes the fastest
# that is free by a lock in the claims volume. The router needs one too: scale to one less than the cards.
x-gpu: &gpu
  build:
    target: gpu
  environment:
    EXPERTD_CLAIM_GPU: /claims
    EXPERTD_WORKERS: ${WORKERS:-2} # the router waits for them, and plans its own share of the experts by it
    NCCL_DEBUG: ${NCCL_DEBUG:-WARN} # INFO shows the transport that NCCL has chosen
  volumes:
    - claims:/claims
  shm_size: 4gb
  ulimits:
    memlock: -1 # for pinned memory
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: all
            capabilities: [gpu]

services:
  router:
    <<: *gpu
  worker:
    <<: *gpu
    depends_on: [router] # so that the router usually gets the fastest card

volumes:
  claims:
