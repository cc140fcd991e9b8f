#include "cpu/runtime/memory.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "cpu/runtime/system.h"

namespace pf::cpu {

namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuses = false;  // a kept block would hide an overrun, or a use after its release
#else
constexpr bool kReuses = true;
#endif

void* allocate(int64_t bytes, size_t alignment) {
  void* const data = os::allocate(std::max<int64_t>(bytes, 1), alignment);
  if (!data) throw std::bad_alloc();
  return data;
}

// Released outputs, oldest first. Nobody waits for the lock, since a forked child may inherit it held.
class IdleOutputs {
 public:
  void* take(int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    for (int i = count_ - 1; i >= 0; --i) {
      if (blocks_[i].bytes == bytes) return remove(i);
    }
    return nullptr;
  }

  void keep(void* data, int64_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!kReuses || !lock || bytes > kMaxBytes) return os::release(data);
    while (count_ == kMaxBlocks || bytes_ + bytes > kMaxBytes) os::release(remove(0));
    blocks_[count_++] = {data, bytes};
    bytes_ += bytes;
  }

  void clear() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    while (count_ > 0) os::release(remove(count_ - 1));
  }

 private:
  // Each layer asks for the sizes that the one before released. On a page of 5,000 patches a hidden state
  // is 23 MB, and this keeps several.
  static constexpr int64_t kMaxBytes = 128 << 20;
  static constexpr int kMaxBlocks = 32;

  void* remove(int i) {
    void* const data = blocks_[i].data;
    bytes_ -= blocks_[i].bytes;
    std::copy(blocks_ + i + 1, blocks_ + count_, blocks_ + i);
    --count_;
    return data;
  }

  std::mutex mutex_;
  int count_ = 0;
  int64_t bytes_ = 0;
  struct {
    void* data;
    int64_t bytes;
  } blocks_[kMaxBlocks] = {};
};

IdleOutputs idle_outputs;

struct ScratchBlock {
  std::unique_ptr<void, void (*)(void*)> data{nullptr, os::release};
  int64_t floats = 0;
};
struct ScratchStack {
  std::vector<ScratchBlock> blocks;
  size_t in_use = 0;
};
thread_local ScratchStack scratch_stack;
constexpr int64_t kMaxKeptFloats = 2 << 20;

}  // namespace

// A large output starts a page, as Paddle's inputs do. A store just ahead of a load, modulo 4 KiB, stalls it.
Buffer::Buffer(int64_t bytes) : data_(idle_outputs.take(bytes)), bytes_(bytes) {
  if (!data_) data_ = allocate(bytes, bytes < 32 << 10 ? 64 : 4096);
}

Buffer::~Buffer() { idle_outputs.keep(data_, bytes_); }

Scratch::Scratch(int64_t floats) {
  ScratchStack& stack = scratch_stack;
  if (stack.in_use == stack.blocks.size()) stack.blocks.emplace_back();
  ScratchBlock& block = stack.blocks[stack.in_use];
  if (block.floats < floats) {
    block = {};
    block.data.reset(allocate((floats + 15) / 16 * 64, 64));
    block.floats = floats;
  }
  data_ = static_cast<float*>(block.data.get());
  ++stack.in_use;
}

Scratch::~Scratch() {
  ScratchBlock& block = scratch_stack.blocks[--scratch_stack.in_use];
  if (!kReuses || block.floats > kMaxKeptFloats) block = {};
}

void release_free_memory() {
  idle_outputs.clear();
  scratch_stack.blocks.resize(scratch_stack.in_use);
  os::trim_heap();
}

}  // namespace pf::cpu
