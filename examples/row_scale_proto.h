#ifndef ACME_ROW_SCALE_PROTO_H_
#define ACME_ROW_SCALE_PROTO_H_

#include "graph/operator_reg.h"

namespace ge {
/**
 * @brief Scale each row, add a bias and clamp the result.
 *
 * @par Inputs:
 * @li x: The rows.
 * @li scale: One factor for each row.
 * @li bias: Added to every row.
 *
 * @par Attributes:
 * limit: The largest magnitude of the result.
 */
REG_OP(RowScale)
    .INPUT(x, TensorType({DT_FLOAT16, DT_FLOAT}))
    .INPUT(scale, TensorType({DT_FLOAT}))
    .OPTIONAL_INPUT(bias, TensorType({DT_FLOAT16, DT_FLOAT}))
    .OUTPUT(y, TensorType({DT_FLOAT16, DT_FLOAT}))
    .ATTR(limit, Float, 6.0f)
    .OP_END_FACTORY_REG(RowScale)
}  // namespace ge

#endif
