// A dialect as people write one by hand. 注释
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Toy_Dialect : Dialect {
  let name = "toy";
  let cppNamespace = "::toy";
  let summary = "Toys.";
  let dependentDialects = ["arith::ArithDialect", "memref::MemRefDialect"];
  let hasConstantMaterializer = 1;
}

def Toy_Rounding : I32EnumAttr<"Rounding", "How to round.", [
  I32EnumAttrCase<"ToNearest", 0, "nearest">, I32EnumAttrCase<"Down", 4, "down">]> {
  let cppNamespace = "::toy";
  let genSpecializedAttr = 0;
}
def Toy_RoundingAttr : EnumAttr<Toy_Dialect, Toy_Rounding, "round">;

def Toy_Hints : I32BitEnumAttr<"Hints", "", [
  I32BitEnumAttrCaseNone<"none">, I32BitEnumAttrCaseBit<"hot", 0>, I32BitEnumAttrCaseBit<"big", 2>
]> {
  let cppNamespace = "::toy";
}

def Toy_Box : TypeDef<Toy_Dialect, "Box"> {
  let mnemonic = "box";
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$element,
                        DefaultValuedParameter<"unsigned", "16">:$align);
  let assemblyFormat = "`<` `[` $shape `]` `,` $element (`,` $align^)? `>`";
}

def Toy_MapAttr : AttrDef<Toy_Dialect, "Map"> {
  let mnemonic = "map";
  let parameters = (ins "::mlir::AffineMap":$map);
  let hasCustomAssemblyFormat = 1;
}

def Toy_Priced : OpInterface<"Priced"> {
  let cppNamespace = "::toy";
  let methods = [
    InterfaceMethod<"Its price.", "std::optional<int64_t>", "getPrice",
                    (ins "::llvm::ArrayRef<::mlir::Value>":$given, "const Shop &":$shop)>,
    InterfaceMethod<"", "bool", "isFree", (ins), [{}], [{ return false; }]>,
  ];
}

def Toy_AddOp : Op<Toy_Dialect, "add", [Pure, Commutative, SameOperandsAndResultType]> {
  let summary = "Add two tensors.";
  let description = [{
    The first line.

      An indented one.
  }];
  let arguments = (ins Arg<TensorOf<[F32, BF16]>, "The left.">:$lhs, AnyTensor:$rhs,
                       DefaultValuedAttr<Toy_RoundingAttr, "::toy::Rounding::Down">:$rounding);
  let results = (outs AnyTensor);
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Toy_LoopOp : Op<Toy_Dialect, "loop", [RecursiveMemoryEffects, IsolatedFromAbove,
    DeclareOpInterfaceMethods<Toy_Priced>]> {
  let arguments = (ins Variadic<Index>:$bounds);
  let regions = (region SizedRegion<1>:$body);
}

def Toy_EndOp : Op<Toy_Dialect, "end", [Terminator, HasParent<"LoopOp">]>;
