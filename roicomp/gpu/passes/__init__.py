"""The passes for GPUs. `own_output` and `stage_plan` serve schedules that use the CPU's lowering."""
