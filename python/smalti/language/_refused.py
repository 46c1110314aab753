"""TileLang's names that Smalti refuses, each with its way out."""

import difflib
from collections.abc import Iterable

from smalti._errors import CompileError

_REASONS = {
    "Blackwell's tensor memory and its instructions have no path yet: use T.gemm.": """
        alloc_tcgen05_instr_desc alloc_tcgen05_instruction_desc alloc_tcgen05_smem_desc
        float4_e2m1_unpacked initialize_tcgen05_descriptor tma_gather4_bytes tma_load_2sm
        alloc_tmem deallocate_tmem make_blockscaled_gemm_layout mma_gemm_blockscaled
        tcgen05_after_thread_sync tcgen05_before_thread_sync tcgen05_cp_warpx4 tcgen05_gemm
        tcgen05_gemm_blockscaled tcgen05_mma_arrive tcgen05_sf_warp_transpose tma_gather4
        tma_scatter4 gemm_blockscaled tcgen05_gemm_sp tcgen05_mma tcgen05_mma_blockscaled""",
    "A kernel's tensors are on one device: copy to the host after the call.": """
        annotate_host_mapped_buffers""",
    "Blackwell's way to take over another cluster's work has no path yet: use T.Persistent.": """
        clc_get_first_ctaid_x clc_get_first_ctaid_y clc_get_first_ctaid_z clc_is_canceled
        clc_try_cancel clc_try_cancel_multicast""",
    "The compiler derives warp roles from T.Pipelined; T.ws states them by hand.": """
        WSID WSPipeline WSRole WSSchedule WSScope WSSync annotate_ws_schedule ws_op
        WSInstr WSOpRef WSSyncKind""",
    "The compiler makes descriptors and picks instructions: use T.gemm, T.copy or T.tma_copy.": """
        alloc_descriptor alloc_wgmma_desc increase_descriptor_offset
        initialize_wgmma_descriptor ptx_cp_async_barrier ptx_cp_async_bulk
        ptx_wgmma_rs ptx_wgmma_ss wgmma_mma
        create_barriers
        ptx_init_barrier_thread_count ptx_mma_sm70""",
    "Pick the lanes with T.Shuffle.": "vectorcombine vectorhigh vectorlow",
    "Put device functions in T.import_source, and call them with T.call_extern.": """
        call_packed q_multiply_shift""",
    "It is a part of TileLang's own workings, and has no counterpart.": """
        BaseTileScheduler allocate decl_buffer get_let_value has_let_value PartialFragment""",
}
#: The way out, by name.
REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}


class MissingNameError(CompileError, AttributeError):
    """Also an AttributeError, so that `hasattr(T, name)` works."""


def missing_name(name: str, known: Iterable[str]) -> MissingNameError:
    if name in REFUSED:
        cause, way_out = f"T.{name} is not supported", REFUSED[name]
    else:
        similar = difflib.get_close_matches(name, [each for each in known if each[0] != "_"], 1)
        cause = f"the language has no T.{name}"
        way_out = (
            f"Did you mean T.{similar[0]}?" if similar else "docs/compatibility.md lists its names."
        )
    return MissingNameError(f"{cause}\n  {way_out}", cause, way_out)


def tvm_ir_error(name: str) -> MissingNameError:
    cause = f"{name} reads or rewrites TVM's IR, which is not supported"
    way_out = "Smalti's IR is its own. Make the change in the kernel's source, as with a @T.macro."
    return MissingNameError(f"{cause}\n  {way_out}", cause, way_out)
