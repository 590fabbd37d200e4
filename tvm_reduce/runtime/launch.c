/* Runs a parallel loop on OpenMP. TVM's own pool pins threads, spins and hangs after fork. */
#include <omp.h>
#include <stdint.h>
#include <xmmintrin.h>

typedef struct { void* sync; int32_t shares; } Team;
typedef int (*Body)(int, Team*, void*);

int tvm_reduce_chosen = 0; /* The user's thread count; 0 leaves it to OpenMP. */
int tvm_reduce_forked = 0; /* libgomp's threads do not survive a fork. */
static __thread int64_t wanted = 1;
static __thread int alone = 0;

void tvm_reduce_work_alone(int flag) { alone = flag; }

/* The most threads that would pay in this thread's next launch. Any other launch gets one. */
void tvm_reduce_want_threads(int64_t threads) { wanted = threads; }

/* A child would wait for ever on the threads of this pool. The next parallel loop starts new ones.
   In a process that was itself forked, those threads are gone and could never be joined. */
void tvm_reduce_before_fork(void) {
  if (!tvm_reduce_forked) omp_pause_resource_all(omp_pause_soft);
}

int tvm_reduce_threads(void) {
  if (tvm_reduce_forked || alone) return 1;
  if (tvm_reduce_chosen) return tvm_reduce_chosen;
  int threads = omp_get_max_threads(), allowed = omp_get_num_procs();
  return threads < allowed ? threads : allowed;
}

/* Every thread computes in the default floating-point mode, and gets its own mode back. */
static int run_share(Body body, void* closure, int share, int shares) {
  const unsigned standard = 0x1f80, flags = 0x3f, own = _mm_getcsr();
  const int unusual = (own & ~flags) != standard;
  Team team = {0, shares};
  if (unusual) _mm_setcsr(standard);
  int failed = body(share, &team, closure);
  if (unusual) _mm_setcsr(own);
  _mm_sfence(); /* Streaming stores are not ordered otherwise. */
  return failed;
}

int tvm_reduce_launch(Body body, void* closure, int unused) {
  const int64_t most = wanted;
  wanted = 1;
  int threads = most > 1 ? tvm_reduce_threads() : 1, failed = 0;
  if (threads == 1) return run_share(body, closure, 0, 1);
  /* Always the whole team: libgomp ends and restarts threads when its size changes. */
#pragma omp parallel num_threads(threads)
  {
    int share = omp_get_thread_num(), team = omp_get_num_threads();
    int shares = team < most ? team : most;
    if (share < shares && run_share(body, closure, share, shares)) failed = -1;
  }
  return failed;
}
