/* Runs a parallel loop on OpenMP. TVM's own pool pins threads, spins and hangs after fork. */
#include <omp.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xmmintrin.h>

typedef struct { void* sync; int32_t shares; } Team;
typedef int (*Body)(int, Team*, void*);

int tvm_reduce_chosen = 0; /* The user's thread count; 0 leaves it to OpenMP. */
static int forked = 0;     /* libgomp's threads do not survive a fork. */
static __thread int64_t wanted = 1;
static __thread int alone = 0;

void tvm_reduce_work_alone(int flag) { alone = flag; }

/* The most threads that would pay in this thread's next launch. Any other launch gets one. */
void tvm_reduce_want_threads(int64_t threads) { wanted = threads; }

/* A child would wait for ever on the threads of this pool. The next parallel loop starts new ones.
   In a process that was itself forked, those threads are gone and could never be joined. */
static void before_fork(void) {
  if (!forked) omp_pause_resource_all(omp_pause_soft);
}

static void in_child(void) { forked = 1; }

/* The fork may have come before this library was loaded, so ask Linux. */
static int was_forked(void) {
  const unsigned forked_without_exec = 0x40;
  char line[1024] = "", *name_end;
  unsigned flags = 0;
  FILE* status = fopen("/proc/self/stat", "re");
  if (status && fread(line, 1, sizeof line - 1, status) && (name_end = strrchr(line, ')')))
    sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  if (status) fclose(status);
  return (flags & forked_without_exec) != 0;
}

__attribute__((constructor)) static void start(void) {
  const char* text = getenv("TVM_REDUCE_NUM_THREADS");
  const long chosen = text ? strtol(text, NULL, 10) : 0;
  tvm_reduce_chosen = 0 < chosen && chosen <= 1024 ? chosen : 0;
  forked = was_forked();
  pthread_atfork(before_fork, NULL, in_child);
}

int tvm_reduce_threads(void) {
  if (forked || alone) return 1;
  if (tvm_reduce_chosen) return tvm_reduce_chosen;
  int threads = omp_get_max_threads(), allowed = omp_get_num_procs();
  return threads < allowed ? threads : allowed;
}

/* The package points an exported library at its own launcher's count. */
int (*tvm_reduce_thread_count)(void) = tvm_reduce_threads;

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
  int threads = most > 1 ? tvm_reduce_thread_count() : 1, failed = 0;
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
