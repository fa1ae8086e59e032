#include "register/op_impl_registry.h"

namespace ops {
static ge::graphStatus InferShapeSoftCap(gert::InferShapeContext* context)
{
    const gert::Shape* x = context->GetInputShape(0);
    gert::Shape* peak = context->GetOutputShape(1);
    *context->GetOutputShape(0) = *x;
    if (x->GetDimNum() == 0) {
        return ge::GRAPH_FAILED;
    }
    peak->SetDimNum(0);
    for (size_t axis = 0; axis + 1 < x->GetDimNum(); ++axis) {
        peak->AppendDim(x->GetDim(axis));
    }
    return ge::GRAPH_SUCCESS;
}

IMPL_OP_INFERSHAPE(SoftCap).InferShape(InferShapeSoftCap);
}  // namespace ops
