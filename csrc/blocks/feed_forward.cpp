#include "feed_forward.h"

namespace kvell {

GatedMlp::GatedMlp(const Packer& packer, Norm norm, const Weights& gate, const Weights& up, const Weights& down,
                   Activation activation) {
  require(gate.inputs == packer.width, "MLP weights do not fit the model's shape");
  Step& step = packer.rehearsal;
  const Weights fused[] = {gate, up};
  in_ = packer.pack(fused, Epilogue::gate, std::move(norm), step.hidden, 1, activation);
  out_ = packer.pack_result(down, step.multiply(*in_, step.hidden, step.scratch[0]), gate.outputs);
}

void GatedMlp::run(Step& step) const {
  const Rows wide = step.multiply(*in_, step.hidden, step.scratch[0]);
  step.profile.ran(Profile::gate_up);
  step.multiply(*out_, wide, step.sum());
  step.profile.ran(Profile::down);
}

RoutedExperts::RoutedExperts(const Packer& packer, Norm router_norm, const Weights& router, size_t chosen,
                             Routing routing, Norm norm, std::span<const Weights> gate_up,
                             std::span<const Weights> down, Activation activation)
    : chosen_(chosen), routing_(std::move(routing)) {
  const size_t count = down.size(), groups = routing_.groups;
  const auto for_each_or_none = [&](const std::vector<float>& all) { return all.empty() || all.size() == count; };
  require(chosen > 0 && chosen <= count && router.outputs == count && gate_up.size() == 2 * count &&
              router.inputs == packer.width && gate_up[0].inputs == packer.width &&
              for_each_or_none(routing_.sigmoid_bias) && for_each_or_none(routing_.scales) &&
              (routing_.kept_groups >= groups || (count % groups == 0 && count >= 2 * groups)),
          "expert weights do not fit the model's shape");
  Step& step = packer.rehearsal;
  router_ = packer.pack({&router, 1}, Epilogue::store, std::move(router_norm), step.hidden);
  experts_.emplace(step.cpu, packer.arena, gate_up, down, packer.format, std::move(norm), step.hidden, activation);
  run(step);
}

void RoutedExperts::run(Step& step) const {
  const size_t count = experts_->count();
  const Rows logits = rows_in(step.scratch[0], step.hidden.count, routing_.room(count));
  step.multiply(*router_, step.hidden, logits);
  step.assignments.resize(logits.count * chosen_);
  step.cpu.pool.run(logits.count, [&](size_t row, int) {
    choose_experts(step.cpu.kernels, logits[row], count, routing_, {&step.assignments[row * chosen_], chosen_});
  });
  experts_->apply(step.cpu, step.hidden, step.assignments, step.sum(), step.expert_memory, step.prepared);
  step.profile.ran(Profile::experts);
}

LayerEmbedding::LayerEmbedding(const Packer& packer, const Tables& tables, const Weights& projection,
                               Norm projection_norm, const Weights& gate, const Weights& output, Activation activation)
    : tables_(tables), projection_norm_(std::move(projection_norm)), activation_(activation) {
  const size_t width = gate.outputs;
  require(tables.own.outputs >= tables.embedding.outputs && tables.first_column + width <= tables.own.inputs &&
              projection.outputs == width && projection.inputs == packer.width && gate.inputs == packer.width &&
              projection_norm_.gain.size() >= width,
          "a layer's embedding does not fit the model's shape");
  Step& step = packer.rehearsal;
  projection_ = packer.pack({&projection, 1}, Epilogue::store, {}, embed(step));
  gate_ = packer.pack({&gate, 1}, Epilogue::store, {}, step.hidden);
  out_ = packer.pack_result(output, gated(step), width);
}

void LayerEmbedding::run(Step& step) const {
  step.multiply(*out_, gated(step), step.sum());
  step.profile.ran(Profile::embed);
}

Rows LayerEmbedding::gated(Step& step) const {
  const Kernels& kernels = step.cpu.kernels;
  const size_t width = gate_->outputs();
  const Rows projected = step.multiply(*projection_, embed(step), step.scratch[1]);
  const Rows stored = step.look_up(tables_.own, tables_.first_column, width, step.scratch[0]);
  const Rows gates = step.multiply(*gate_, step.hidden, step.scratch[2]);
  step.cpu.pool.run(gates.count, [&](size_t row, int) {
    kernels.norm_head(projected[row], projection_norm_.gain.data(), width, projection_norm_.eps);
    kernels.add_scaled(stored[row], width, 1, projected[row]);
    kernels.activate(activation_, gates[row], projected[row], width);
  });
  return gates;
}

void Scale::run(Step& step) const {
  const Rows rows = step.hidden;
  step.cpu.pool.run(rows.count, [&](size_t row, int) {
    for (size_t i = 0; i < rows.stride; ++i) rows[row][i] *= gain_;
  });
}

CloseSum::CloseSum(const Packer& packer, std::optional<Norm> norm) : norm_(std::move(norm)), width_(packer.width) {
  require(!packer.rehearsal.settled(), "no sum is open");
  require(!norm_ || norm_->gain.size() == round_up(width_, kBlock), "a norm does not fit the model's shape");
  run(packer.rehearsal);
}

void CloseSum::run(Step& step) const {
  const Kernels& kernels = step.cpu.kernels;
  const Rows result = step.close_sum(), sum = step.sum();
  step.cpu.pool.run(result.count, [&](size_t row, int) {
    if (norm_) {
      const float factor = kernels.inverse_rms(result[row], width_, norm_->eps);
      kernels.scale_row(result[row], norm_->gain.data(), width_, factor, result[row]);
    }
    kernels.add_scaled(result[row], width_, 1, sum[row]);
  });
}

}  // namespace kvell
