// Python's entry to the kernel that runs a jet's program.
#pragma once

#include <cstring>

#include "bindings/activation.h"

namespace torchnnx::bindings {

// `packed` holds JetTerms. The operands have `given` channels in all, and the results `wanted`.
inline JetProgram jet_program_of(const Call& call, const py::bytes& packed, int64_t given,
                                 int64_t wanted) {
  constexpr int64_t kMostRows = 1 << 24;
  const std::string_view bytes = packed;
  call.require(!bytes.empty() && bytes.size() % sizeof(JetTerm) == 0, "the program",
               "is not a list of terms");
  JetProgram program{std::vector<JetTerm>(bytes.size() / sizeof(JetTerm))};
  memcpy(program.terms.data(), bytes.data(), bytes.size());
  const int64_t first_result = kFirstOperandRow + given;
  program.rows = first_result + wanted;
  for (const JetTerm& term : program.terms)
    program.rows = std::max(program.rows, int64_t{term.target} + 1);
  call.require(program.rows < kMostRows, "the program", "has too many rows");

  std::vector<bool> is_set(program.rows);
  std::fill_n(is_set.begin(), first_result, true);
  for (const JetTerm& term : program.terms) {
    for (const int row : {term.left, term.right}) {
      call.require(row >= 0 && row < program.rows && is_set[row], "the program",
                   "reads a row that is not set");
      if (row < kFirstOperandRow) program.derivatives = std::max(program.derivatives, row);
    }
    if (term.target == -1) continue;
    call.require(term.target >= first_result, "the program", "writes to an operand");
    is_set[term.target] = true;
  }
  const auto results = is_set.begin() + first_result;
  call.require(std::count(results, results + wanted, true) == wanted, "the program",
               "leaves a result unset");
  return program;
}

// The activation's name is empty if the program reads no derivatives.
template <class Kernel>
void jet_program(const std::vector<Tensor>& results, const std::vector<Tensor>& operands,
                 const py::bytes& packed, const std::string& name, double first, double second) {
  if (operands.empty() || operands.size() > kMostJetOperands || results.empty() ||
      results.size() > kMostJetResults)
    throw py::value_error("jet_program: expected 1 to 3 operands and 1 or 2 results");
  const Tensor& lead = operands[0];
  const Call call(Kernel::name(), lead);
  call.require_floating();
  const auto describe = [&](const std::vector<Tensor>& tensors, JetArray* arrays) {
    int64_t channels = 0;
    for (const Tensor& tensor : tensors) {
      call.check(tensor, "a jet", lead.dtype);
      call.require(tensor.rank > 0 && tensor.sizes[0] > 0, "a jet", "must have channels");
      call.require(tensor.rank == lead.rank &&
                       std::equal(lead.sizes + 1, lead.sizes + lead.rank, tensor.sizes + 1),
                   "a jet", "must have the shape of the others");
      require_contiguous(call, tensor, "a jet");
      *arrays++ = {tensor.data, tensor.sizes[0]};
      channels += tensor.sizes[0];
    }
    return channels;
  };
  JetOperands op{};
  const int64_t given = describe(operands, op.operands), wanted = describe(results, op.results);
  const JetProgram program = jet_program_of(call, packed, given, wanted);
  op.dtype = lead.dtype;
  op.elements = lead.numel() / lead.sizes[0];
  if (program.derivatives > 0) op.activation = activation_named(call, name, first, second);
  if (results.size() > 1) backend::prepare_result(results[1]);
  call.run(results[0], Kernel::function(), program, op);
}

}  // namespace torchnnx::bindings
