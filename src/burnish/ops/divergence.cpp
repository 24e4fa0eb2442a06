#include "burnish/ops/divergence.h"

#include <cmath>

namespace burnish::ops {
namespace {

/// Takes log-probabilities and overwrites them. Returns the divergence, and its derivative by the logits.
std::pair<Tensor, Tensor> divergence_and_slopes(const Tensor& student, const Tensor& teacher, double beta) {
  const Tensor student_probs = student.exp();
  if (beta == 0) {
    const Tensor teacher_probs = teacher.exp();
    return {teacher.sub_(student).mul_(teacher_probs).sum(1), student_probs.sub_(teacher_probs)};
  }
  const Tensor mixture =
      beta == 1 ? teacher : at::logaddexp(student + std::log1p(-beta), teacher + std::log(beta));
  const Tensor terms = student.sub_(mixture).mul_(student_probs);
  const Tensor from_student = terms.sum(1);
  const Tensor slopes = terms.addcmul_(student_probs, from_student.unsqueeze(1), -1);
  if (beta == 1) return {from_student, slopes};
  const Tensor from_teacher = teacher.exp().mul_(teacher - mixture).sum(1);
  return {at::lerp(from_student, from_teacher, beta), slopes.mul_(1 - beta)};
}

}  // namespace

Tensor divergence(const Tensor& student, const Tensor& teacher, float temperature, float beta) {
  // A few rows at a time keep the temporaries small, and on a CPU in its cache.
  const int64_t rows = student.is_cpu() ? 8 : 128;
  const auto log_probs = [&](const Tensor& logits) {
    return (temperature == 1 ? logits : logits / temperature).log_softmax(1);
  };
  Tensor result = student.new_empty({student.size(0)});
  for (int64_t first = 0; first < student.size(0); first += rows) {
    const auto part = [&](const Tensor& tensor) { return tensor.slice(0, first, first + rows); };
    Tensor out = part(teacher);
    const auto [values, slopes] = divergence_and_slopes(log_probs(part(student)), log_probs(out), beta);
    part(result).copy_(values);
    at::div_out(out, slopes, temperature);
  }
  return result;
}

}  // namespace burnish::ops
