#pragma once

namespace burnish::ops {
namespace plain {}
namespace cpu = plain;
}  // namespace burnish::ops
