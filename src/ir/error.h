// Source locations, and the errors that speak of the user's program.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace smalti {

struct SourceLine {
  std::string file;
  int line = 0;
  int column = 0;    ///< Zero-based, in `text`.
  std::string text;  ///< The line as the user wrote it; may be empty.
};

/// Null where a node has no origin in a user's file.
using SourceLocation = std::shared_ptr<const SourceLine>;

/// "attention.py:31", or "" for no location.
std::string to_string(const SourceLocation& location);

/// The location, the cause, the source line with a caret, and the way out.
std::string format_diagnostic(const SourceLocation& location, const std::string& cause,
                              const std::string& way_out = "");

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An error at a line of the user's program.
class LocatedError : public Error {
 public:
  LocatedError(SourceLocation location, std::string cause, std::string way_out = "");

  const SourceLocation& location() const { return location_; }
  const std::string& cause() const { return cause_; }
  const std::string& way_out() const { return way_out_; }

 private:
  SourceLocation location_;
  std::string cause_;
  std::string way_out_;
};

/// The program is invalid, or the target cannot run it.
class CompileError : public LocatedError {
 public:
  using LocatedError::LocatedError;
};

/// Running the program showed a fault in it.
class CheckError : public LocatedError {
 public:
  using LocatedError::LocatedError;
};

/// A call's arguments do not fit the kernel.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// Reports a broken invariant of the compiler itself, as a CompileError.
[[noreturn]] void internal_error(const std::string& what, const SourceLocation& location = {});

}  // namespace smalti
