/* Loads an exported library through TVM's runtime, and calls two ops from four threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

enum { ROWS = 300, LENGTH = 1000, THREADS = 4 };
static TVMFFIObjectHandle var, softmax;

static TVMFFIAny call(TVMFFIObjectHandle function, TVMFFIAny* arguments, int count) {
  TVMFFIAny result = {.type_index = kTVMFFINone};
  if (TVMFFIFunctionCall(function, arguments, count, &result)) {
    TVMFFIObjectHandle error;
    TVMFFIErrorMoveFromRaised(&error);
    TVMFFIErrorCell* cell = (TVMFFIErrorCell*)((TVMFFIObject*)error + 1);
    fprintf(stderr, "%.*s\n", (int)cell->message.size, cell->message.data);
    exit(1);
  }
  return result;
}

static TVMFFIAny call_global(const char* name, TVMFFIAny* arguments, int count) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  return call(function, arguments, count);
}

#define TEXT(text) {.type_index = kTVMFFIRawStr, .v_c_str = (text)}
#define INTEGER(number) {.type_index = kTVMFFIInt, .v_int64 = (number)}
#define TENSOR(tensor) {.type_index = kTVMFFIDLTensorPtr, .v_ptr = &(tensor)}

static void* work(void* number) {
  int64_t shape[] = {ROWS, LENGTH};
  float *data = malloc(sizeof(float) * ROWS * LENGTH), variances[ROWS];
  for (int i = 0; i < ROWS * LENGTH; i++) data[i] = i % 2 * 2 * (long)number;
  DLTensor x = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape};
  DLTensor out = {variances, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape};
  call(var, (TVMFFIAny[]){TENSOR(x), INTEGER(1), INTEGER(0), TENSOR(out)}, 4);
  call(softmax, (TVMFFIAny[]){TENSOR(x), INTEGER(0), TENSOR(x)}, 3); /* In place. */
  printf("variance %g, probability %.6f\n", variances[ROWS - 1], data[0]);
  free(data);
  return NULL;
}

int main(int count, char** words) {
  if (count != 2) return fprintf(stderr, "usage: %s LIBRARY\n", words[0]), 2;
  TVMFFIAny module = call_global("ffi.ModuleLoadFromFile", (TVMFFIAny[]){TEXT(words[1])}, 1);
  TVMFFIAny lookup[] = {module, TEXT("var"), INTEGER(0)};
  var = call_global("ffi.ModuleGetFunction", lookup, 3).v_ptr;
  lookup[1].v_c_str = "softmax";
  softmax = call_global("ffi.ModuleGetFunction", lookup, 3).v_ptr;
  pthread_t threads[THREADS];
  for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void*)i);
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  return 0;
}
