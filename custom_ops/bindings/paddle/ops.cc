// Every Paddle custom op, for static graphs, exported programs and CUDA. One translation unit, since Paddle's
// headers take most of the compile time.
#include "bindings/paddle/activation.h"
#include "bindings/paddle/attention.h"
#include "bindings/paddle/cache.h"
#include "bindings/paddle/cross_entropy.h"
#include "bindings/paddle/linear.h"
#include "bindings/paddle/linear_attention.h"
#include "bindings/paddle/norm.h"
#include "bindings/paddle/paged.h"
#include "bindings/paddle/penalty.h"
#include "bindings/paddle/rope.h"
#include "bindings/paddle/softmax.h"

void pf_set_gpu_runner(GpuRunner* runner) { gpu_runner = runner; }
