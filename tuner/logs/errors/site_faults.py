"""Patterns of the faults of a site: its limits, devices, disks, network and scheduler.

Each table has the messages under the fix for them. No layout would fix these.
"""

# These name memory, or come with errors that do.
LIMITS = {
    "InfiniBand could not lock memory: `ulimit -l` must be unlimited on every node": (
        r"((?<![a-z])(ibv|fi|mlx5dv)_|libfabric|\bUCX |NET/(IB|OFI)|register (memory|MR))"
        r".{0,160}cannot allocate memory|RLIMIT_MEMLOCK",
        r"ibv_(reg_mr|create_[cq][qp])\w{0,12}(\(.{0,80}\))? failed|max locked memory limit",
    ),
    "Enlarge /dev/shm, as with Docker's --shm-size or --ipc=host, and clear what is left in it": (
        r"error while (creating|attaching to) shared memory segment|failed to extend /dev/shm",
        r"posix_fallocate failed|/dev/shm.{0,120}no space left|no space left.{0,40}/dev/shm",
    ),
    "Raise `ulimit -n` on every node": (r"too many open files|received 0 items of ancdata",),
    "Raise `ulimit -u`, or the container's limit on processes": (
        r"can't start new thread|pthread_create failed|thread creation failed",
        r"fork: (retry: )?resource temporarily unavailable",
    ),
    "Allow NVLS its memory by restarting Fabric Manager, or set NCCL_NVLS_ENABLE=0": (
        r"failed to bind NVLink SHARP",
    ),
}
FAULTS = {
    "A GPU has failed. Leave that node out, and report it with the Xid lines of its `dmesg`": (
        r"uncorrectable (ECC|NVLink) error|ErrorECCUncorrectable|ERROR_ECC_UNCORRECTABLE",
        # A program's own bad access also logs an Xid: 13, 31, 43 or 45.
        r"\bXid\b(?: \([^)]{0,30}\))?+\W{1,3}+(?!(13|31|43|45)\b)\d|fallen off the bus",
        r"GPU is lost|GPU_IS_LOST|GPU requires reset|unable to determine the device handle",
        r"over nvlink or a hardware error|uncorrectable hardware error|ErrorContained",
        r"HW Exception by GPU|amdgpu.{0,40}GPU reset|\bHBM.{0,20}ECC error|UCE ERROR",
        r"(CUDA|HIP)(.{0,20}error:?| unknown) ?(unknown )?error\b|ErrorUnknown\b",
        r"cuda runtime error \((30|999)\)|CUDA_ERROR_UNKNOWN|cuda failure.{0,30}'unknown error",
        r"unspecified launch failure|CUDA_ERROR_LAUNCH_FAILED|the launch timed out",
    ),
    "The driver's parts do not match or are not loaded. Have the node rebooted, or leave it out": (
        r"Driver/library version mismatch|unsupported display driver|SYSTEM_DRIVER_MISMATCH",
        r"forward compatibility was attempted|failed to initialize NVML|driver not loaded",
        r"couldn't communicate with the NVIDIA driver|CUDA driver initialization failed",
    ),
    "Have nvidia-fabricmanager started on that node, in the driver's version": (
        r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY",
    ),
    "Another process holds the GPU: see `nvidia-smi` on that node": (
        r"busy or unavailable|ErrorDevicesUnavailable|synStatus.{0,30}device acquire failed",
    ),
    "The process sees no GPU. Check the job's request, CUDA_VISIBLE_DEVICES and the node": (
        r"no (CUDA|HIP) GPUs are available|no (CUDA|ROCm)-capable device|GPUs, no GPUs found",
    ),
    "Use another port": (r"EADDRINUSE|address already in use",),
    "Free some space, or write elsewhere": (
        r"no space left on device|disk quota exceeded|not enough (free )?disk space|StorageFull",
        r"PytorchStreamWriter failed writing|inline_container.{0,20}unexpected pos",
        r"low on resource: ephemeral|ephemeral local storage usage exceeds|DiskPressure\]",
        r"exceed(ed|ing) \w{1,12} quota",
    ),
    "A file system failed. Check its mount on that node": (
        r"stale (NFS )?file handle|input/output error|transport endpoint (is not|shutdown)",
        r"remote I/O error",
    ),
    "Check the fabric's links with `ibstat`, and NCCL_IB_HCA and NCCL_IB_GID_INDEX": (
        r"NET/IB ?: Got completion|IBV_WC_\w{1,20}_ERR|transport retry count(er)? exceeded",
        r"NET/IB ?:.{0,30} Got async.{0,30}(fatal|catastrophic|(port|violation|queue) error)",
        r"\bibv_\w{1,30}(\(\))? failed|NET/OFI Request.{0,40} completed with error",
        r"check failed.{0,60}no IB device found|error cqe|\bUCX +ERROR|libfabric error: ",
    ),
    "The nodes cannot reach each other. Check MASTER_ADDR, NCCL_SOCKET_IFNAME and the firewall": (
        r"no route to host|network is unreachable|no socket interface found",
        r"unable to find address for|connectFullMesh failed.{0,200}(refused|timed out)",
    ),
    "A node failed. Run it again, without that node": (
        r"DUE TO NODE FAILURE|node failure on|\bNODE_FAIL\b|ORTE has lost communication",
        r"task launch for.{0,30} failed|job credential expired|prolog (failed|failure)",
        r"node has crashed|has been marked dead|\bNodeDiedError",
    ),
    "The container did not start. Check the image, and the node's container toolkit": (
        r"nvidia-container-cli: \w{1,20} error|pyxis: container start failed",
    ),
}
# The scheduler ended the job. What the ranks print after that follows from it.
ENDINGS = {
    "The job ran out of time. Ask for more, or resume from a checkpoint": (
        r"DUE TO TIME LIMIT|has exceeded its time limit|\bState: TIMEOUT\b",
        r"job killed: (walltime|cput)|exceeded (its |hard )?wall ?(time|clock)|TERM_(RUN|CPU)LIMIT",
        r"exceeding walltime|h_rt.{0,30} (limit|exceeded)|CPU time limit exceeded",
        r"Reason: +DeadlineExceeded|longer than (the )?specified deadline",
    ),
    "The scheduler took the nodes back. Run it again, or resume from a checkpoint": (
        r"CANCELLED AT .{0,40}DUE TO (PREEMPTION|JOB REQUEUE)|TERM_(PREEMPT|ADMIN|REQUEUE)",
        r"\bState: PREEMPTED\b|preempted by |preempted in order to|PreemptionByScheduler",
        r"Reason: +Evicted|Warning +Evicted|imminent node shutdown|spot instance interruption",
    ),
}
# Something else ended the job, perhaps because a rank had failed.
SIGNALS = {
    "Its terminal was closed. Run it under a scheduler or tmux, as torchrun undoes nohup": (
        r"Received (1|Signals\.SIGHUP) death signal|got signal: 1\b",
    ),
    "Something outside ended it. Look in the scheduler's record, and in the other nodes' logs": (
        r"Received (15|Signals\.SIGTERM) death signal|got signal: 15\b|failed \(exitcode: -15\)",
        r"CANCELLED AT|job step aborted|force terminated job|job deleted at request",
        r"\bTERM_(FORCE_)?OWNER|aborted by PBS server|^(\S+: task \S+ )?Terminated$",
        r"user defined signal [12]|return code = -15\b|receiv(ed|ing) (signal 15|SIGTERM)\b",
    ),
    "A bus error usually means that /dev/shm is full. Enlarge it": (
        r"\bSIGBUS\b|exitcode *: -7\b|return code = -7\b|\bbus error\b(?!: sev)",
    ),
}
