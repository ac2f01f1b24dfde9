// Lets Python choose the emulated device.
#include "common/kernel.h"
#include "scheduler.h"

namespace unihead {
namespace {

struct Settings {
  UNIHEAD_KEYWORDS(
    int capability, multiprocessors;
    bool reverse;
  )
};

void configure(const Settings& settings, const Context&) {
  emulator::device = {settings.capability, settings.multiprocessors, settings.reverse};
}

const Kernel kConfigure("configure_emulator", configure);

}  // namespace
}  // namespace unihead
