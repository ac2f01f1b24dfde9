// How a parameter struct is filled from Python's keywords, with each parameter declared once:
//
//   struct ForwardParams : SharedParams {
//     UNIHEAD_KEYWORDS(
//       Tensor<2> input, output;
//       OptionalTensor<1> bias;
//       double eps;
//     )
//   };
//
// The struct stays a plain aggregate. The macro keeps the text of the declarations, which gives the
// keywords' names, and aggregate initialisation visits the fields in that order, which gives their
// types. A base or a field that is itself a parameter struct adds its own keywords.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>

#include "common/levels.h"
#include "common/tensor.h"

// Takes all of a struct's fields, with no initialisers, and nothing else.
#define UNIHEAD_KEYWORDS(...) \
  __VA_ARGS__                 \
  static constexpr const char* kDeclarations = #__VA_ARGS__;

namespace unihead {

template <class T>
concept ParameterStruct = requires { T::kDeclarations; };

// Where a tensor of any rank goes.
struct TensorField {
  template <int Rank>
  TensorField(Tensor<Rank>* tensor, bool may_be_none = false)
      : data(&tensor->data),
        dtype(&tensor->dtype),
        size(tensor->size),
        stride(tensor->stride),
        rank(Rank),
        may_be_none(may_be_none) {}
  template <int Rank>
  TensorField(OptionalTensor<Rank>* tensor) : TensorField(tensor, /*may_be_none=*/true) {}

  void** data;
  DType* dtype;
  int64_t *size, *stride;
  int rank;
  bool may_be_none;
};

// The types that a parameter may have.
using Field = std::variant<bool*, int*, int64_t*, double*, PerLevel*, Levels*, TensorField>;
using FieldReader = std::function<void(std::string_view keyword, Field)>;

template <ParameterStruct Params>
Params read_keywords(const FieldReader& read);

namespace detail {

// A field's name is the word before a comma or a semicolon.
constexpr size_t count_fields(std::string_view text) {
  return std::count(text.begin(), text.end(), ',') + std::count(text.begin(), text.end(), ';');
}

constexpr std::string_view field_name(std::string_view text, size_t index) {
  for (; index > 0; --index) text.remove_prefix(text.find_first_of(",;") + 1);
  text = text.substr(0, text.find_first_of(",;"));
  return text.substr(text.rfind(' ') + 1);
}

// Converts to the type of whatever it initialises.
struct Initialiser {
  const FieldReader& read;
  std::string_view keyword;

  template <class T>
  operator T() const {
    if constexpr (ParameterStruct<T>) {
      return read_keywords<T>(read);
    } else {
      T field{};
      read(keyword, &field);
      return field;
    }
  }
};

template <class Derived>
struct AnyBaseOf {
  template <class Base>
    requires(std::is_base_of_v<Base, Derived> && !std::is_same_v<Base, Derived>)
  operator Base() const;
};

template <class Params, class... Initialisers>
concept TakesInitialisers = requires(Initialisers... each) { Params{each...}; };

template <class Params, class... Initialisers>
Params initialise(Initialisers... each) {
  static_assert(!TakesInitialisers<Params, Initialisers..., Initialiser>,
                "a field is outside UNIHEAD_KEYWORDS");
  return Params{each...};
}

template <class Params, size_t... kIndex>
Params read_fields(const FieldReader& read, std::index_sequence<kIndex...>) {
  static constexpr std::string_view kNames[] = {field_name(Params::kDeclarations, kIndex)...};
  if constexpr (TakesInitialisers<Params, AnyBaseOf<Params>>) {
    return initialise<Params>(Initialiser{read, {}}, Initialiser{read, kNames[kIndex]}...);
  } else {
    return initialise<Params>(Initialiser{read, kNames[kIndex]}...);
  }
}

}  // namespace detail

// Calls `read` for each field, in the order of their declarations.
template <ParameterStruct Params>
Params read_keywords(const FieldReader& read) {
  constexpr size_t kFields = detail::count_fields(Params::kDeclarations);
  return detail::read_fields<Params>(read, std::make_index_sequence<kFields>{});
}

}  // namespace unihead
