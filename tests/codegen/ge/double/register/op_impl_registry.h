// A test double of the few parts of GE's runtime that generated inference uses.
#pragma once
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ge {
using graphStatus = uint32_t;
constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xffffffff;
enum Format : int32_t { FORMAT_ND = 2 };
enum DataType : int32_t {
    DT_FLOAT = 0, DT_INT8 = 2, DT_INT32 = 3, DT_UINT8 = 4, DT_INT16 = 6, DT_UINT16 = 7,
    DT_UINT32 = 8, DT_INT64 = 9, DT_UINT64 = 10, DT_DOUBLE = 11, DT_BOOL = 12, DT_UNDEFINED = 28,
};
}  // namespace ge

namespace gert {
struct Shape {
    static constexpr size_t kMaxDimNum = 25;
    std::vector<int64_t> dims{-7};  // What GE leaves in an output is arbitrary.
    size_t GetDimNum() const { return dims.size(); }
    int64_t GetDim(size_t axis) const { return dims.at(axis); }
    void SetDimNum(size_t rank) { dims.resize(rank); }
    void AppendDim(int64_t dim) { dims.push_back(dim); }
};

struct Tensor {
    ge::DataType dtype = ge::DT_UNDEFINED;
    int format = ge::FORMAT_ND, origin_format = ge::FORMAT_ND;
    Shape shape;
    bool is_constant = false;
    std::string data;
    ge::DataType GetDataType() const { return dtype; }
    int GetStorageFormat() const { return format; }
    int GetOriginFormat() const { return origin_format; }
    template <typename T>
    const T* GetData() const { return is_constant ? reinterpret_cast<const T*>(data.data()) : nullptr; }
};
using CompileTimeTensorDesc = Tensor;

template <typename T>
struct Range {
    T min, max;
    const T* GetMin() const { return &min; }
    const T* GetMax() const { return &max; }
    T* GetMin() { return &min; }
    T* GetMax() { return &max; }
};
using TensorRange = Range<Tensor>;

struct ContinuousVector {
    size_t size = 0;
    std::string data;
    size_t GetSize() const { return size; }
    const void* GetData() const { return data.data(); }
};

struct ContinuousVectorVector {
    std::vector<ContinuousVector> vectors;
    size_t GetSize() const { return vectors.size(); }
    const ContinuousVector* Get(size_t index) const { return &vectors.at(index); }
};

struct RuntimeAttrs {
    std::vector<const void*> pointers;
    template <typename T>
    const T* GetAttrPointer(size_t index) const { return static_cast<const T*>(pointers.at(index)); }
};

struct AnchorInstanceInfo {
    size_t start = 0, count = 0;
    size_t GetInstanceStart() const { return start; }
    size_t GetInstanceNum() const { return count; }
};

struct ExtendedKernelContext {
    std::vector<AnchorInstanceInfo> input_ports, output_ports;
    std::vector<Tensor> inputs, outputs;
    RuntimeAttrs attrs;
    const RuntimeAttrs* GetAttrs() const { return &attrs; }
    const AnchorInstanceInfo* GetIrInputInstanceInfo(size_t port) const { return &input_ports.at(port); }
    const AnchorInstanceInfo* GetIrOutputInstanceInfo(size_t port) const { return &output_ports.at(port); }
    const Tensor* GetOutputDesc(size_t index) const { return &outputs.at(index); }
    size_t GetComputeNodeOutputNum() const { return outputs.size(); }
    const Tensor* GetDynamicInputDesc(size_t port, size_t instance) const { return &inputs.at(input_ports.at(port).start + instance); }
};

struct InferShapeContext : ExtendedKernelContext {
    const Shape* GetDynamicInputShape(size_t port, size_t instance) const { return &GetDynamicInputDesc(port, instance)->shape; }
    const Tensor* GetDynamicInputTensor(size_t port, size_t instance) const { return GetDynamicInputDesc(port, instance); }
    Shape* GetOutputShape(size_t index) { return &outputs.at(index).shape; }
};

struct InferShapeRangeContext : ExtendedKernelContext {
    std::vector<Range<Shape>> input_ranges, output_ranges;
    std::vector<TensorRange> input_tensors;
    const Range<Shape>* GetDynamicInputShapeRange(size_t port, size_t instance) const { return &input_ranges.at(input_ports.at(port).start + instance); }
    const TensorRange* GetDynamicInputTensorRange(size_t port, size_t instance) const { return &input_tensors.at(input_ports.at(port).start + instance); }
    Range<Shape>* GetOutputShapeRange(size_t index) { return &output_ranges.at(index); }
};

struct InferDataTypeContext : ExtendedKernelContext {
    ge::DataType GetDynamicInputDataType(size_t port, size_t instance) const { return GetDynamicInputDesc(port, instance)->dtype; }
    ge::graphStatus SetOutputDataType(size_t index, ge::DataType dtype)
    {
        outputs.at(index).dtype = dtype;
        return ge::GRAPH_SUCCESS;
    }
};

struct Registration {
    ge::graphStatus (*infer_shape)(InferShapeContext*) = nullptr;
    ge::graphStatus (*infer_dtype)(InferDataTypeContext*) = nullptr;
    ge::graphStatus (*infer_range)(InferShapeRangeContext*) = nullptr;
    std::vector<int> value_inputs;
    Registration& InferShapeRange(decltype(infer_range) function) { return infer_range = function, *this; }
    Registration& OutputShapeDependOnCompute(std::initializer_list<int>) { return *this; }
    Registration& InferShape(decltype(infer_shape) function) { return infer_shape = function, *this; }
    Registration& InferDataType(decltype(infer_dtype) function) { return infer_dtype = function, *this; }
    Registration& InputsDataDependency(std::initializer_list<int> ports) { return value_inputs = ports, *this; }
};
inline std::map<std::string, Registration> registry;
}  // namespace gert

#define IMPL_OP_INFERSHAPE(op) [[maybe_unused]] static auto& registered_##op = gert::registry[#op]
