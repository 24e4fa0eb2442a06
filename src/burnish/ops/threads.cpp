#include "burnish/ops/threads.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace burnish::ops {

void release_worker_threads() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}

}  // namespace burnish::ops
