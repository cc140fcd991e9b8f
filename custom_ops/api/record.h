// An operator is a plain struct of tensors and options, with `void run(Context&) const`. That struct is the
// one declaration of its parameters: a binding fills it through `read_record`, field by field and in order,
// nested structs included.
#pragma once

#include <type_traits>

namespace pf {

template <class T>
struct As {};

// Converts to any type T for which the reader has `T next(As<T>)`. For a nested struct there is none, so
// aggregate initialisation goes on to that struct's own fields.
template <class Reader>
struct Field {
  Reader& reader;

  template <class T, class = decltype(std::declval<Reader&>().next(As<T>{}))>
  operator T() const {
    return reader.next(As<T>{});
  }
};

template <class Void, class Record, class... Fields>
constexpr bool kHasRoomFor = false;
template <class Record, class... Fields>
constexpr bool kHasRoomFor<std::void_t<decltype(Record{std::declval<Fields>()...})>, Record, Fields...> =
    true;

template <class Record, class Reader, class... Fields>
Record read_record(Reader& reader, Fields... fields) {
  if constexpr (kHasRoomFor<void, Record, Fields..., Field<Reader>>) {
    return read_record<Record>(reader, fields..., Field<Reader>{reader});
  } else {
    return Record{fields...};
  }
}

}  // namespace pf
