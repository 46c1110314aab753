// The passes of the CUDA back end, in the order that lower.cpp runs them. Each is in the file of
// its name, which opens with what it needs and what it guarantees.
#pragma once

#include "cuda/kernel_state.h"

namespace smalti::cuda {

Function specialise_alignment(const Function& function);

void order_branches(Lowering& state);
void expand_scans(Lowering& state);
void forward_variables(Lowering& state);
void normalise(Lowering& state);
void reshape_loops(Lowering& state);
void orient_tiles(Lowering& state);
void keep_in_registers(Lowering& state);
void confine_fragments(Lowering& state);
void forward_factors(Lowering& state);
void cover_products(Lowering& state);
void select_matrix_instructions(Lowering& state);
void forward_stores(Lowering& state);
void branch_on_alignment(Lowering& state);
void choose_shared_layouts(Lowering& state);
void check_described_loads(Lowering& state);
void set_stages(Lowering& state);
void copy_pages(Lowering& state);
void specialise_warps(Lowering& state);
void pipeline_copies(Lowering& state);
void prefetch_loads(Lowering& state);
void overlap_loads(Lowering& state);
void infer_layouts(Lowering& state);
void bind_loops(Lowering& state);
void skip_idle_masks(Lowering& state);
void expand_reductions(Lowering& state);
void rotate_loops(Lowering& state);
void plan_shared_memory(Lowering& state);
void insert_barriers(Lowering& state);
void place_waits(Lowering& state);
void stage_stores(Lowering& state);
void lower_matrix_products(Lowering& state);
void distribute_loops(Lowering& state);
void share_loads(Lowering& state);
void lift_loads_from_branches(Lowering& state);
void flatten_buffers(Lowering& state);
void synchronise_copies(Lowering& state);
void widen_in_words(Lowering& state);
void select_scalar_forms(Lowering& state);
void convert_branches(Lowering& state);
void unroll_loops(Lowering& state);
void select_registers(Lowering& state);
void isolate_counters(Lowering& state);
void cover_functions(Lowering& state);
void schedule_blocks(Lowering& state);
void prepare_launch(Lowering& state);

}  // namespace smalti::cuda
