#include "files.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <stdexcept>
#include <system_error>

namespace expertd {

int64_t read_exactly(int fd, int64_t offset, int64_t bytes, char* to) {
  const auto began = std::chrono::steady_clock::now();
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(fd, to + done, bytes - done, offset + done);
    if (count == 0) throw std::runtime_error("the file ends too soon");
    if (count < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    if (count > 0) done += count;
  }
  return std::chrono::nanoseconds(std::chrono::steady_clock::now() - began).count();
}

}  // namespace expertd
