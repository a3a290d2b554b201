// A layer's experts as Python hands them over.
#pragma once

#include "bound.h"
#include "expert_calls.h"

namespace expertd {

struct Table : ExpertTable {
  Table(uint32_t experts, int64_t width, int64_t intermediate, int64_t out_width, bool gated, Activation activation, ClampKind kind,
        float first, float second)
      : ExpertTable{decltype(entries)(experts), width, intermediate, out_width, gated, activation, {kind, first, second}} {}

  void put(size_t expert, std::optional<Bound> gate, const Bound& up, const Bound& down) {
    struct Entry {
      Expert expert;
      std::vector<Bound> kept;  // which only a thread with the GIL may free
    };
    require(gate.has_value() == gated, "an expert has gate weights if and only if its layer is gated");
    if (gate) require_shape(*gate, "gate", intermediate, width);
    require_shape(up, "up", intermediate, width);
    require_shape(down, "down", out_width, intermediate);
    const auto entry = std::make_shared<Entry>(Entry{{gate ? Matrix(*gate) : Matrix{}, up, down}, {gate ? *gate : up, up, down}});
    for (const Bound& matrix : entry->kept) matrix.alone().complete();
    entries.at(expert) = {entry, &entry->expert};
  }
};

}  // namespace expertd
