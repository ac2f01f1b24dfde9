// Asks Linux to back a new buffer with huge pages.
//
// The C library maps a large buffer afresh each time, and its first use then takes a page fault
// every 4 KiB, which can cost more than the kernel that fills it. Many distributions give huge
// pages only to memory that asks for them.
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/kernel.h"

namespace unihead::cpu {
namespace {

struct Params {
  UNIHEAD_KEYWORDS(
    Tensor<1> buffer;
    int64_t bytes;
  )
};

void advise([[maybe_unused]] const Params& params, const Context&) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(params.buffer.data);
  const uintptr_t first = round_up(address, kHugePage);
  const uintptr_t last = (address + params.bytes) / kHugePage * kHugePage;
  // It is only advice: where it fails, the buffer has ordinary pages.
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

const Kernel kAdvise("advise_huge_pages", advise);

}  // namespace
}  // namespace unihead::cpu
