// Apart from the pool, since an exported library has the pool and no description of the machine.
#include "arch/machine.h"
#include "runtime/thread_pool.h"

namespace smalti {

int default_thread_count() { return host_machine().cores; }

}  // namespace smalti
