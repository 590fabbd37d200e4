/* Runs a parallel loop on OpenMP. TVM's own pool pins threads, spins and hangs after fork. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>

#include "modes.h"
#include "process.h"

typedef struct { void* sync; int32_t shares; } Team;
typedef int (*Body)(int, Team*, void*);
typedef struct { Body body; void* closure; int64_t most; int failed; } Loop;

static struct {
  int (*max_threads)(void), (*num_procs)(void), (*proc_bind)(void);
  int (*num_threads)(void), (*thread_num)(void), (*pause_resource_all)(int);
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
} omp;

int tvm_reduce_chosen = 0; /* The user's thread count; 0 leaves it to OpenMP. */
static int has_threads = 0; /* libgomp's threads do not survive a fork. */
static int quota, untouched_limit;
static __thread int64_t wanted = 1;
static __thread int alone = 0, has_asked_pytorch = 0;

void tvm_reduce_work_alone(int flag) { alone = flag; }

/* The most threads that would pay in this thread's next launch. Any other launch gets one. */
void tvm_reduce_want_threads(int64_t threads) { wanted = threads; }

/* A child would wait for ever on the threads of this pool. The next parallel loop starts new ones.
   In a process that was itself forked, those threads are gone and could never be joined. */
static void before_fork(void) {
  const int soft = 1;
  if (has_threads) omp.pause_resource_all(soft);
}

static void in_child(void) { has_threads = 0; }

/* Under OMP_PROC_BIND, libgomp pins the thread that loads it. Linking it would leave no way back. */
static void* open_openmp(void) {
  cpu_set_t own;
  const int is_known = !sched_getaffinity(0, sizeof own, &own);
  void* library = dlopen("libgomp.so.1", RTLD_NOW);
  if (!library) return NULL;
  omp.max_threads = dlsym(library, "omp_get_max_threads");
  omp.num_procs = dlsym(library, "omp_get_num_procs");
  omp.proc_bind = dlsym(library, "omp_get_proc_bind");
  omp.num_threads = dlsym(library, "omp_get_num_threads");
  omp.thread_num = dlsym(library, "omp_get_thread_num");
  omp.pause_resource_all = dlsym(library, "omp_pause_resource_all");
  omp.parallel = dlsym(library, "GOMP_parallel");
  if (is_known && omp.proc_bind()) sched_setaffinity(0, sizeof own, &own);
  return library;
}

__attribute__((constructor)) static void start(void) {
  const char *text = getenv("TVM_REDUCE_NUM_THREADS"), *limit = getenv("OMP_NUM_THREADS");
  const long chosen = text ? strtol(text, NULL, 10) : 0;
  tvm_reduce_chosen = 0 < chosen && chosen <= 1024 ? chosen : 0;
  if (!open_openmp()) return;
  has_threads = omp.pause_resource_all && !was_forked(); /* It came with GCC 9. */
  quota = cores_in_quota();
  untouched_limit = limit && atoi(limit) > 0 ? atoi(limit) : omp.num_procs();
  pthread_atfork(before_fork, NULL, in_child);
}

/* OpenMP's limit is per thread. PyTorch applies its own to a new thread only when first asked. */
static void ask_pytorch(void) {
  has_asked_pytorch = 1;
  if (omp.max_threads() != untouched_limit) return;
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  int (*get_num_threads)(void) = library ? dlsym(library, "_ZN2at15get_num_threadsEv") : NULL;
  if (get_num_threads) get_num_threads();
}

static int least(int a, int b) { return a < b ? a : b; }

int tvm_reduce_threads(void) {
  if (!has_threads || alone) return 1;
  if (tvm_reduce_chosen) return tvm_reduce_chosen;
  if (!has_asked_pytorch) ask_pytorch();
  return least(least(omp.max_threads(), omp.num_procs()), quota);
}

/* The package points an exported library at its own launcher's count. */
int (*tvm_reduce_thread_count)(void) = tvm_reduce_threads;

/* Every thread computes in the default floating-point mode, and gets its own mode back. */
static int run_share(Body body, void* closure, int share, int shares) {
  const uint64_t own = get_mode();
  Team team = {0, shares};
  if (!is_standard(own)) set_mode(STANDARD_MODE);
  int failed = body(share, &team, closure);
  if (!is_standard(own)) set_mode(own);
  finish_streaming();
  return failed;
}

static void run_in_team(void* shared) {
  Loop* loop = shared;
  int share = omp.thread_num(), team = omp.num_threads();
  int shares = team < loop->most ? team : loop->most;
  if (share < shares && run_share(loop->body, loop->closure, share, shares)) loop->failed = -1;
}

int tvm_reduce_launch(Body body, void* closure, int unused) {
  const int64_t most = wanted;
  wanted = 1;
  const int threads = most > 1 && omp.pause_resource_all ? tvm_reduce_thread_count() : 1;
  if (threads == 1) return run_share(body, closure, 0, 1);
  Loop loop = {body, closure, most, 0};
  cpu_set_t own; /* libgomp also pins each thread that starts its first team. */
  const int may_be_pinned = omp.proc_bind() && !sched_getaffinity(0, sizeof own, &own);
  /* Always the whole team: libgomp ends and restarts threads when its size changes. */
  omp.parallel(run_in_team, &loop, threads, 0);
  if (may_be_pinned) sched_setaffinity(0, sizeof own, &own);
  return loop.failed;
}
