#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace smalti::v1 {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program is invalid, or the target cannot run it.
class CompileError : public Error {
 public:
  using Error::Error;
};

/// Running the program showed a fault in it.
class CheckError : public Error {
 public:
  using Error::Error;
};

/// A call's arguments do not fit.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

}  // namespace smalti::v1
#pragma GCC visibility pop
