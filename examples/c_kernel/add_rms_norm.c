// ge.AddRmsNorm in C, for opreg's ffi backend. run.py builds it and tests it.
#include <math.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

static const DLTensor* tensor(const TVMFFIAny* argument) {
  if (argument->type_index == kTVMFFIDLTensorPtr) return argument->v_ptr;
  return (const DLTensor*)((const char*)argument->v_obj + sizeof(TVMFFIObject));
}

static int64_t size(const DLTensor* t) {
  int64_t count = 1;
  for (int axis = 0; axis < t->ndim; axis++) count *= t->shape[axis];
  return count;
}

static void* element(const DLTensor* t, int64_t index) {
  return (char*)t->data + t->byte_offset + index * (t->dtype.bits / 8);
}

static float load(const DLTensor* t, int64_t index) {
  if (t->dtype.bits == 32) return *(float*)element(t, index);
  if (t->dtype.code == kDLFloat) return *(_Float16*)element(t, index);
  uint32_t bits = (uint32_t)*(uint16_t*)element(t, index) << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static void store(const DLTensor* t, int64_t index, float value) {
  if (t->dtype.bits == 32) {
    *(float*)element(t, index) = value;
  } else if (t->dtype.code == kDLFloat) {
    *(_Float16*)element(t, index) = value;
  } else {  // bfloat16, rounded to nearest even.
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    *(uint16_t*)element(t, index) = isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
}

// The arguments are the inputs, the outputs and the attrs. opreg has checked their types.
TVM_FFI_DLL_EXPORT int __tvm_ffi_add_rms_norm(void* self, const TVMFFIAny* args, int32_t count,
                                              TVMFFIAny* result) {
  const DLTensor *x1 = tensor(args), *x2 = tensor(args + 1), *gamma = tensor(args + 2);
  const DLTensor *y = tensor(args + 3), *rstd = tensor(args + 4), *x = tensor(args + 5);
  double epsilon = args[6].v_float64;
  int64_t rows = size(rstd), width = size(gamma);

  for (int64_t row = 0, start = 0; row < rows; row++, start += width) {
    double squares = 0;
    for (int64_t i = start; i < start + width; i++) {
      float sum = load(x1, i) + load(x2, i);
      store(x, i, sum);
      squares += (double)sum * sum;
    }
    float scale = 1 / sqrt(squares / width + epsilon);
    store(rstd, row, scale);
    for (int64_t i = start; i < start + width; i++) {
      store(y, i, (load(x1, i) + load(x2, i)) * scale * load(gamma, i - start));
    }
  }
  return 0;
}
