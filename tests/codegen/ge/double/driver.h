// Reads nodes from stdin, one a line, and prints for each what the registered functions infer.
#include <algorithm>
#include <deque>
#include <iostream>

#include "register/op_impl_registry.h"

static int64_t read_number()
{
    int64_t number = 0;
    std::cin >> number;
    return number;
}

static std::string read_bytes()
{
    std::string data(read_number(), '\0');
    for (char& byte : data) byte = static_cast<char>(read_number());
    return data;
}

static gert::ContinuousVector read_vector() { return {static_cast<size_t>(read_number()), read_bytes()}; }

static gert::Shape read_shape()
{
    gert::Shape shape;
    shape.dims.resize(read_number());
    for (int64_t& dim : shape.dims) dim = read_number();
    return shape;
}

static void print_shape(const gert::Shape& shape)
{
    std::cout << "[";
    for (int64_t dim : shape.dims) std::cout << dim << ", ";
    std::cout << "], ";
}

static void read_inputs(gert::InferShapeRangeContext& node, const std::vector<int>& value_inputs)
{
    for (int port = 0, port_count = read_number(); port < port_count; ++port) {
        node.input_ports.push_back({node.inputs.size(), static_cast<size_t>(read_number())});
        for (size_t instance = 0; instance < node.input_ports.back().count; ++instance) {
            gert::Tensor& tensor = node.inputs.emplace_back();
            tensor.dtype = static_cast<ge::DataType>(read_number());
            tensor.format = read_number();
            tensor.origin_format = read_number();
            tensor.shape = read_shape();
            node.input_ranges.push_back({read_shape(), read_shape()});
            // GE gives the host an input's data only if the op has asked for it.
            tensor.is_constant = read_number() && std::count(value_inputs.begin(), value_inputs.end(), port);
            tensor.data = read_bytes();
            node.input_tensors.push_back({tensor, tensor});
        }
    }
}

int main()
{
    for (std::string op; std::cin >> op;) {
        const gert::Registration& functions = gert::registry.at(op);
        gert::InferShapeRangeContext node;
        read_inputs(node, functions.value_inputs);
        std::deque<gert::ContinuousVectorVector> attrs(read_number());
        for (auto& attr : attrs) {
            const int depth = read_number();  // Of lists; -1 for an attr that is not set.
            attr.vectors.resize(read_number());
            for (auto& vector : attr.vectors) vector = read_vector();
            const void* pointer = depth == 2 ? &attr : nullptr;
            if (depth == 0) pointer = attr.vectors[0].data.c_str();
            if (depth == 1) pointer = &attr.vectors[0];
            node.attrs.pointers.push_back(pointer);
        }
        for (int remaining_ports = read_number(); remaining_ports > 0; --remaining_ports) {
            node.output_ports.push_back({node.outputs.size(), static_cast<size_t>(read_number())});
            gert::Tensor output;
            output.format = read_number();
            output.origin_format = read_number();
            node.outputs.resize(node.outputs.size() + node.output_ports.back().count, output);
        }
        gert::InferShapeContext shapes{node};
        gert::InferDataTypeContext dtypes{node};
        gert::Shape empty_shape;
        empty_shape.SetDimNum(0);
        node.output_ranges.assign(node.outputs.size(), {empty_shape, empty_shape});
        if ((functions.infer_dtype && functions.infer_dtype(&dtypes)) || functions.infer_shape(&shapes) ||
            functions.infer_range(&node)) {
            std::cout << "None\n";
            continue;
        }
        std::cout << "[";
        for (size_t index = 0; index < node.outputs.size(); ++index) {
            std::cout << "(" << dtypes.outputs[index].dtype << ", ";
            print_shape(shapes.outputs[index].shape);
            print_shape(node.output_ranges[index].min);
            print_shape(node.output_ranges[index].max);
            std::cout << "), ";
        }
        std::cout << "]\n";
    }
}
