#pragma once

#include "burnish/algo/supervised.h"

namespace burnish {

/// A supervised algorithm that compares each answer's log-probability with a reference model's.
class ReferenceAlgorithm : public SupervisedAlgorithm {
 public:
  ReferenceAlgorithm(const Models& models, const TrainingOptions& options, const ReferenceOptions& reference,
                     bool precomputes);

  MemoryNeeds memory_needs() const final { return reference_.added_to(Algorithm::memory_needs()); }
  void prepare(ModelRunner& runner, Dataset& dataset) final;
  void serialize_tensors(const Archive& archive) final;
  Metrics step(Step& step) final;

 protected:
  /// Calls `reference_log_probs` with all the sequences that the loss of these rows needs.
  virtual void precompute(ModelRunner& runner, const Batches& rows) = 0;

  /// [sequences], on the device. With the policy's `keep_together`, equal weights give equal bits.
  /// `ld_alpha` weights the tokens as in `length_desensitized`.
  Tensor reference_log_probs(ModelRunner& runner, const std::vector<Sequence>& sequences,
                             int64_t keep_together, std::optional<double> ld_alpha = {});

 private:
  Reference reference_;
  bool precomputes_;
};

void check_reference_options(const ReferenceOptions& reference, bool precomputes);

/// [outputs]: LD-DPO's weight for each token of some pairs. It is `alpha` past the length of the pair's
/// shorter answer, and otherwise 1.
Tensor length_desensitized(std::span<const Sequence> pairs, double alpha, at::Device device);

/// The cross-entropy of sigmoid(`margins`) with a label of 1 - `smoothing`.
Tensor smoothed_sigmoid_loss(const Tensor& margins, double smoothing);

/// (x^power - 1) / power, given log x. As `power` goes to 0 it becomes log x.
Tensor box_cox(const Tensor& logs, double power);

/// The `rewards/` and `logps/` metrics, from [2 * pairs] values.
Metrics preference_metrics(const Tensor& rewards, const Tensor& log_probs);

}  // namespace burnish
