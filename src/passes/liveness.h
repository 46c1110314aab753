// Whether what a tile holds can still be read.
#pragma once

#include "ir/stmt.h"

namespace smalti {

/// Whether `block` may read `tile` before it has overwritten all of it.
bool reads_old_contents(const Block& block, const Buffer& tile);
/// Whether `stmt` writes all of `tile` before it reads any.
bool overwrites(const Stmt& stmt, const Buffer& tile);
/// Whether what `tile` holds after `stmt`, which stands somewhere in `root`, may be read later.
bool is_live_after(const Block& root, const Stmt& stmt, const Buffer& tile);

}  // namespace smalti
