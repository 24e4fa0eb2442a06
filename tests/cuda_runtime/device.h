#pragma once

namespace stand_in {

inline constexpr int static_shared_bytes = 48 << 10;

int current_device();

/// Notes that the current device is in use, which torch asks the driver about.
void create_context();

/// The most shared memory that a kernel may opt in to.
int most_shared_bytes();

}  // namespace stand_in
