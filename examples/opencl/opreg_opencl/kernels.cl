// Built once for each dtype, with T, LOAD and STORE defined. Each work item takes one element or row.

__kernel void gelu(__global const T* x, __global T* y) {
  size_t i = get_global_id(0);
  float value = LOAD(x, i);
  float logit = 1.5957691216f * (value + 0.044715f * value * value * value);
  STORE(y, i, value / (1 + exp(-logit)));
}

// `run` is the number of elements in one half of the dim that is cut, and the dims after it.
__kernel void swi_glu(__global const T* x, __global T* y, long run) {
  size_t i = get_global_id(0), place = i + i / run * run;
  float gate = LOAD(x, place);
  STORE(y, i, gate / (1 + exp(-gate)) * LOAD(x, place + run));
}

__kernel void add_rms_norm(__global const T* x1, __global const T* x2, __global const T* gamma,
                           __global T* y, __global float* rstd, __global T* x, long width,
                           float epsilon) {
  size_t row = get_global_id(0), start = row * width;
  float squares = 0;
  for (size_t i = start; i < start + width; i++) {
    float sum = LOAD(x1, i) + LOAD(x2, i);
    STORE(x, i, sum);
    squares += sum * sum;
  }
  rstd[row] = rsqrt(squares / width + epsilon);
  for (size_t i = start; i < start + width; i++) {
    STORE(y, i, (LOAD(x1, i) + LOAD(x2, i)) * rstd[row] * LOAD(gamma, i - start));
  }
}
