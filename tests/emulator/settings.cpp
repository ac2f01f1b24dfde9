// Lets Python choose the emulated device.
#include "common/kernel.h"
#include "scheduler.h"

namespace unihead {
namespace {

struct Settings {
  emulator::Device device;

  static Settings read(const Arguments& arguments) {
    return {{arguments["capability"], arguments["multiprocessors"], arguments["reverse"]}};
  }
};

void configure(const Settings& settings, const Context&) { emulator::device = settings.device; }

const Kernel kConfigure("configure_emulator", configure);

}  // namespace
}  // namespace unihead
