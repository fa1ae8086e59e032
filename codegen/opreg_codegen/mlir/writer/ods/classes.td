// A dtype that MLIR lacks.
class Opreg_DType<string name> : OpaqueType<"core", name, name>;

// A tensor of unknown rank meets any condition on its rank.
class Opreg_TensorOf<list<Type> elements, Pred rank>
    : TensorOf<elements, [Or<[Neg<HasRankPred>, rank]>], "tensor of the declared rank">;

class Opreg_ScalarOf<list<Type> elements>
    : ConfinedType<AnyTypeOf<elements>, [Neg<IsShapedTypePred>], AnyTypeOf<elements>.summary>;

class Opreg_ScalarOrTensorOf<list<Type> elements>
    : AnyTypeOf<elements # [TensorOf<elements>]>;

// Those of another dialect.
class Opreg_OtherType<string name> : Type<CPred<"::llvm::isa<" # name # ">($_self)">, name, name>;

class Opreg_OtherAttr<string name> : Attr<CPred<"::llvm::isa<" # name # ">($_self)">, name> {
  let storageType = name;
  let returnType = name;
  let convertFromStorage = "$_self";
  let constBuilderCall = name # "::get($_builder.getContext(), $0)";
}

// Each choice is a C++ string literal.
class Opreg_StrIsOneOf<list<string> choices> : AttrConstraint<
    Or<!foreach(choice, choices,
                CPred<"::llvm::cast<::mlir::StringAttr>($_self).getValue() == " # choice>)>,
    "whose value is one of the declared choices"> {
  list<string> opregChoices = choices;
}

// AllElementTypesMatch, for optional and variadic values too.
class Opreg_SameElementType<list<string> names, list<string> ranges> : PredOpTrait<
    "all of {" # !interleave(names, ", ") # "} have same element type",
    CPred<"[&] { ::llvm::SmallVector<::mlir::Type> types; " #
          !interleave(!foreach(range, ranges,
              "for (::mlir::Value value : " # range # ") "
              "types.push_back(::mlir::getElementTypeOrSelf(value)); "), "") #
          "return ::llvm::all_equal(types); }()">> {
  list<string> values = names;
}

class Opreg_Is<string name, Type element>
    : SubstLeaves<"$_self", "::mlir::getElementTypeOrSelf($" # name # ")", element.predicate>;

class Opreg_OneRowOf<list<list<Pred>> rows> : PredOpTrait<
    "the element types are a declared combination", Or<!foreach(row, rows, And<row>)>>;
