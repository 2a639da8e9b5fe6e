# Each sample's runs, in order. The figures are invented, and the readings model-labelled.
pandas_plain.txt: &frame
  - {model: tiny 3B, gpus: 16, mp: 1, mbs: 4, status: oom, note: ""}
  - &second {precision: bf16, mp: 2, mbs: 2, gbs: 128, step_s: 2.1505, mem_reserved_mib: 62976}
  - &third {mp: 4, mbs: 1, step_s: 2.604, mem_reserved_mib: 41216}
pandas_wrapped.txt: *frame
pandas_index.csv: *frame
pandas.html: *frame
pandas_transposed.txt: [*second, *third]
pandas_cut.txt:
  - {gpus: 16, status: oom}
  - {gpus: 16, mp: null, step_s: 2.1505}
  - {step_s: 2.604, mem_reserved_mib: 41216}
pandas_grouped.txt:
  - {mp: 1, mbs: 1, step_s: 3.5}
  - {mp: 1, mbs: 2, step_s: 3.25}
  - {mp: 2, mbs: 1, step_s: 4}
  - {mp: 2, mbs: 2, step_s: 3.75}
tabulate_simple.txt: &setups
  - {case: plain DDP, gpus: 8, mbs: 2, step_s: 1.8402, mem_reserved_mib: 73216}
  - {zero: 2, gpus: 8, mbs: 4, step_s: 1.51275, mem_reserved_mib: 59392}
tabulate.rst: *setups
rich_wrapped.txt: *setups
tabulate_floats.txt:
  - {mp: 2, pp: 4, step_s: 1.372}
  - {mp: 4, pp: 2, step_s: 1.519}
pull_request.md:
  - {build: main, step_s: 0.8124, mem_reserved_mib: 53760}
  - {build: This PR, step_s: 0.745, mem_reserved_mib: 49152}
linked_cells.md:
  - {case: small-lora, gpu: H100, gpus: 8, seq: 4096, step_s: 2, mem_reserved_mib: 30720}
  - {gpu: A100 80GB, gpus: 4, seq: 2048, step_s: 4, mem_reserved_mib: 72704}
chinese.md:
  - {gpus: 8, mp: 2, pp: 2, gbs: 64, recompute: none, step_s: 5.25, mem_reserved_mib: 63488}
  - {seq: 4096, mp: 1, pp: 4, recompute: full, step_s: 6.5}
joint_sizes.md:
  - {model: Toy 30B, mp: 4, pp: 2, dp: 8, gbs: 256, precision: bf16, step_s: 7.5, tflops: 402.5}
  - {mp: 8, mbs: 2, precision: fp8, step_s: 6.25}
trainer_metrics.csv:
  - {case: first, mbs: 4, recompute: full, step_s: 2.5, samples_per_s: 25.6, mem_reserved_mib: null}
  - {case: second, mbs: 8, recompute: none, step_s: 2, samples_per_s: 32}
percentiles.txt:
  - {case: eager, step_s: 0.4205, mem_alloc_mib: 30210}
  - {case: compiled, step_s: 0.35, mem_alloc_mib: 27884}
spans.html:
  - {model: Toy 8B, mp: 2, build: v1.4, step_s: 3.5, mem_reserved_mib: 71680}
  - {mp: 2, build: v1.5, step_s: 3.25, mem_reserved_mib: 67584}
  - {model: Toy 8B, pp: 2, build: v1.4, status: oom}
  - {pp: 2, build: v1.5, step_s: 3.75}
grouped_rows.md:
  - {model: Toy 1B, gpus: 4, samples_per_s: 50, step_s: null, mem_reserved_mib: null}
  - {model: Toy 1B, gpus: 4, case: compiled, samples_per_s: 60, step_s: null}
commits.md:
  - {build: commit 4f2a, dp: 4, step_s: 0.91}
  - {build: commit 9c1e, step_s: 0.88}
odd_cells.md:
  - {mp: 2, interleave: 1, precision: null, recompute: null, gbs: null, step_s: 11.5, mem_reserved_mib: null}
  - {mp: 4, interleave: 1, gbs: 512, step_s: 12.25, mem_reserved_mib: null}
phases.md:
  - {case: base, build: "", step_s: 0.402, mem_reserved_mib: null}
  - {case: fused, step_s: 0.355}
recipes.md:
  - {gpus: 1, mbs: 2, samples_per_s: 1, mem_reserved_mib: 18944}
  - {gpus: 8, gpu: A100, samples_per_s: 16}
text_report.txt:
  - {case: 'DDP, bf16', step_s: 0.412, mem_reserved_mib: 39424}
  - {step_s: 1.02}
  - {status: oom}
remarks.md:
  - {step_s: 2.4, mem_reserved_mib: 59392}
  - {step_s: 2}
builds_in_brackets.md:
  - {build: baseline, step_s: 0.51, mem_reserved_mib: 30720}
  - {build: this PR, step_s: 0.48, mem_reserved_mib: 28672}
polars.txt:
  - {mp: 1, step_s: 0.9005, mem_reserved_mib: 51200}
  - {mbs: 4, step_s: 0.85}
spaced_sizes.md:
  - {mbs: 2, recompute: selective, samples_per_s: 8, mem_reserved_mib: 72192}
  - {mp: 2, recompute: full, samples_per_s: 4}
grid.txt:
  - {dp: 4, step_s: 1.25, mem_reserved_mib: 40960}
  - {step_s: 1.6, samples_per_s: 40}
before_and_after.md:
  - {build: Before, gpus: 16, step_s: 5.12, mem_alloc_mib: 61000}
  - {step_s: 4, samples_per_s: 64}
