/* The floating-point mode, and the fence after streaming stores, for each architecture. */
#include <stdint.h>

#ifdef __aarch64__

enum { STANDARD_MODE = 0, STATUS_BITS = 0 };

static uint64_t get_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}

static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }

/* The barriers that order other stores order these too. */
static void finish_streaming(void) {}

#else

#include <xmmintrin.h>

enum { STANDARD_MODE = 0x1f80, STATUS_BITS = 0x3f };

static uint64_t get_mode(void) { return _mm_getcsr(); }

static void set_mode(uint64_t mode) { _mm_setcsr(mode); }

static void finish_streaming(void) { _mm_sfence(); }

#endif

static int is_standard(uint64_t mode) { return (mode & ~(uint64_t)STATUS_BITS) == STANDARD_MODE; }
