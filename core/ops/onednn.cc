#include "core/ops/onednn.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <oneapi/dnnl/dnnl.hpp>
#include <utility>

#include "core/ops/kernels/launch.h"
#include "core/runtime/aten.h"

namespace slideaug {
namespace {

using DataType = dnnl::memory::data_type;
using FormatTag = dnnl::memory::format_tag;
using MemoryDesc = dnnl::memory::desc;

const dnnl::engine& GetCpuEngine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

DataType ToDataType(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBFloat16: return DataType::bf16;
    case at::kChar: return DataType::s8;
    default: return DataType::f32;
  }
}

dnnl::primitive_attr MakeAttributes(const dnnl::post_ops& post_ops) {
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(post_ops);
  // With a scratchpad per call, several threads can execute one primitive concurrently.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

// Caches the primitives of one layer by input shape, and the layer's weights in each layout that
// those primitives require. Thread-safe.
class PrimitiveCache {
 public:
  PrimitiveCache(const at::Tensor& weight, FormatTag weight_format)
      : weight_(weight.contiguous()), weight_format_(weight_format) {}

  // Returns a descriptor that lets oneDNN choose the layout.
  MemoryDesc MakeWeightDesc(at::ScalarType dtype) const {
    return {weight_.sizes().vec(), ToDataType(dtype), FormatTag::any};
  }

  // Calls `make_primitive_desc` only on a cache miss. `bias` may be null.
  template <typename DescFactory>
  void ExecutePrimitive(const at::Tensor& input, void* bias, const at::Tensor& output,
                        const DescFactory& make_primitive_desc) const {
    const auto entry = GetOrCreateEntry(input.sizes().vec(), make_primitive_desc);
    const at::Tensor scratchpad =
        at::empty({static_cast<int64_t>(entry->scratchpad_desc.get_size())}, at::kByte);
    const dnnl::engine& engine = GetCpuEngine();
    dnnl::stream stream(engine);
    entry->primitive.execute(
        stream, {{DNNL_ARG_SRC, {entry->input_desc, engine, input.data_ptr()}},
                 {DNNL_ARG_WEIGHTS, entry->packed_weights},
                 {DNNL_ARG_BIAS, {entry->bias_desc, engine, bias}},
                 {DNNL_ARG_DST, {entry->output_desc, engine, output.data_ptr()}},
                 {DNNL_ARG_SCRATCHPAD, {entry->scratchpad_desc, engine, scratchpad.data_ptr()}}});
    stream.wait();
  }

 private:
  static constexpr size_t kMaxEntryCount = 64;

  struct Entry {
    dnnl::primitive primitive;
    dnnl::memory packed_weights;
    MemoryDesc input_desc, bias_desc, output_desc, scratchpad_desc;
  };

  template <typename DescFactory>
  std::shared_ptr<const Entry> GetOrCreateEntry(std::vector<int64_t> key,
                                                const DescFactory& make_primitive_desc) const {
    key.push_back(at::get_num_threads());  // A primitive is compiled for a fixed thread count.
    const std::scoped_lock lock(mutex_);
    if (const auto it = entries_.find(key); it != entries_.end()) return it->second;
    if (entries_.size() == kMaxEntryCount) entries_.clear();
    const dnnl::primitive_desc desc = make_primitive_desc();
    return entries_[key] = std::make_shared<Entry>(
               dnnl::primitive(desc), GetOrPackWeights(desc.weights_desc(0)), desc.src_desc(0),
               desc.weights_desc(1), desc.dst_desc(0), desc.scratchpad_desc());
  }

  // Requires `mutex_`.
  dnnl::memory GetOrPackWeights(const MemoryDesc& layout) const {
    const auto it = std::ranges::find(packed_weights_, layout, &dnnl::memory::get_desc);
    if (it != packed_weights_.end()) return *it;
    dnnl::memory unpacked(
        {weight_.sizes().vec(), ToDataType(weight_.scalar_type()), weight_format_}, GetCpuEngine(),
        weight_.data_ptr());
    dnnl::memory& packed = packed_weights_.emplace_back(layout, GetCpuEngine());
    dnnl::stream stream(GetCpuEngine());
    dnnl::reorder(unpacked, packed).execute(stream, unpacked, packed);
    stream.wait();
    return packed;
  }

  at::Tensor weight_;
  FormatTag weight_format_;
  mutable std::mutex mutex_;  // Guards the members below.
  mutable std::map<std::vector<int64_t>, std::shared_ptr<const Entry>> entries_;
  mutable std::vector<dnnl::memory> packed_weights_;
};

class OneDnnDense : public Dense {
 public:
  OneDnnDense(const at::Tensor& weight, Epilogue epilogue, at::ScalarType dtype)
      : cache_(weight.t(), FormatTag::ab),
        output_width_(weight.size(0)),
        epilogue_(epilogue),
        dtype_(dtype) {}

  at::Tensor operator()(const at::Tensor& input, const at::Tensor& addend) const override {
    const bool accumulate = epilogue_ == Epilogue::kAccumulate;
    // With AVX2, oneDNN's GELU post-op takes as long as the multiplication.
    const bool use_gelu_kernel = epilogue_ == Epilogue::kBiasGelu && dtype_ == at::kFloat;
    const int64_t row_count = input.size(0);
    const at::Tensor output = accumulate ? addend : at::empty({row_count, output_width_}, dtype_);
    cache_.ExecutePrimitive(input, accumulate ? nullptr : addend.data_ptr(), output, [&] {
      dnnl::post_ops post_ops;
      if (accumulate) post_ops.append_sum();
      if (epilogue_ == Epilogue::kBiasGelu && !use_gelu_kernel)
        post_ops.append_eltwise(dnnl::algorithm::eltwise_gelu_tanh, 0, 0);
      const auto make_matrix_desc = [&](int64_t height, int64_t width) {
        return MemoryDesc({height, width}, ToDataType(dtype_), FormatTag::ab);
      };
      return dnnl::matmul::primitive_desc(
          GetCpuEngine(), make_matrix_desc(row_count, input.size(1)), cache_.MakeWeightDesc(dtype_),
          accumulate ? MemoryDesc() : make_matrix_desc(1, output_width_),
          make_matrix_desc(row_count, output_width_), MakeAttributes(post_ops));
    });
    if (use_gelu_kernel) {
      LaunchCpuKernel({static_cast<int>(row_count), 1, static_cast<int>(output_width_)},
                      GeluKernel{output.data_ptr<float>(), output_width_});
    }
    return output;
  }

 private:
  PrimitiveCache cache_;
  int64_t output_width_;
  Epilogue epilogue_;
  at::ScalarType dtype_;
};

class OneDnnConv : public NhwcConv {
 public:
  OneDnnConv(const ConvWeights& weights, ConvOptions options, at::ScalarType dtype)
      : cache_(options.group_count > 1 ? weights.weight.unflatten(0, {options.group_count, -1})
                                       : weights.weight,
               options.group_count > 1 ? FormatTag::goihw : FormatTag::oihw),
        weight_shape_(weights.weight.sizes().vec()),
        bias_(weights.bias.contiguous()),
        options_(options),
        relu_(weights.relu),
        dtype_(dtype) {}

  at::Tensor operator()(const at::Tensor& input, at::Tensor output) const override {
    output =
        PrepareOutput(std::move(output), options_.ComputeOutputShape(input, weight_shape_), dtype_);
    cache_.ExecutePrimitive(input, bias_.data_ptr(), output, [&] {
      dnnl::post_ops post_ops;
      if (options_.accumulate) post_ops.append_sum();
      if (relu_) post_ops.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
      const dnnl::memory::dims padding(2, (weight_shape_[2] - 1) / 2);
      const auto make_nhwc_desc = [&](const at::Tensor& tensor) {
        return MemoryDesc({tensor.size(0), tensor.size(3), tensor.size(1), tensor.size(2)},
                          ToDataType(dtype_), FormatTag::nhwc);
      };
      return dnnl::convolution_forward::primitive_desc(
          GetCpuEngine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
          make_nhwc_desc(input), cache_.MakeWeightDesc(dtype_),
          MemoryDesc({bias_.numel()}, DataType::f32, FormatTag::a), make_nhwc_desc(output),
          {options_.stride, options_.stride}, padding, padding, MakeAttributes(post_ops));
    });
    return output;
  }

 private:
  PrimitiveCache cache_;
  std::vector<int64_t> weight_shape_;
  at::Tensor bias_;
  ConvOptions options_;
  bool relu_;
  at::ScalarType dtype_;
};

bool CpuHasIsa(dnnl::cpu_isa isa) {
  const auto required_bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & required_bits) == required_bits;
}

}  // namespace

bool CpuHasAvx2() { return CpuHasIsa(dnnl::cpu_isa::avx2); }
bool CpuHasVnni() {
  return CpuHasIsa(dnnl::cpu_isa::avx2_vnni) || CpuHasIsa(dnnl::cpu_isa::avx512_core_vnni);
}
bool CpuHasBf16() { return CpuHasIsa(dnnl::cpu_isa::avx512_core_bf16); }
bool CpuHasAmx() { return CpuHasIsa(dnnl::cpu_isa::avx512_core_amx); }

// Implemented as a 1 x 1 convolution. With AVX2, oneDNN's int8 matmul calls its GEMM, whose
// initialisation shares a symbol with the copy of oneDNN inside LibTorch. The GEMM then falls back
// to a reference implementation that is 18 times slower.
MatmulFunction MakeOneDnnInt8Matmul(const at::Tensor& weights) {
  return [cache = std::make_shared<PrimitiveCache>(weights.unsqueeze(2), FormatTag::oiw)](
             const at::Tensor& input, const at::Tensor& output) {
    cache->ExecutePrimitive(input, /*bias=*/nullptr, output, [&] {
      return dnnl::convolution_forward::primitive_desc(
          GetCpuEngine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
          MemoryDesc({1, input.size(1), input.size(0)}, DataType::u8, FormatTag::nwc),
          cache->MakeWeightDesc(at::kChar),
          MemoryDesc({1, output.size(1), output.size(0)}, DataType::s32, FormatTag::nwc), {1}, {0},
          {0}, MakeAttributes({}));
    });
  };
}

std::unique_ptr<Dense> MakeOneDnnDense(const at::Tensor& weight, Epilogue epilogue,
                                       at::ScalarType dtype) {
  return std::make_unique<OneDnnDense>(weight, epilogue, dtype);
}

std::unique_ptr<NhwcConv> MakeOneDnnConv(const ConvWeights& weights, ConvOptions options,
                                         at::ScalarType dtype) {
  return std::make_unique<OneDnnConv>(weights, options, dtype);
}

}  // namespace slideaug
