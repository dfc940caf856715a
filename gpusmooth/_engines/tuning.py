"""The thresholds that were tuned for speed. None changes the estimator.

Those for the CPU come from `python -m bench edge_cases`. Those for the GPU come from
`python -m bench instruction_counts`; `python -m bench gpu` sweeps those that counts cannot decide.
"""

# The execution plan. Sizes are in points, over all series.
MAX_POINTS_WITHOUT_JIT = 100  # a call up to this size never waits for a compiler
MAX_POINTS_FOR_EAGER_QUARTILES = 2**12  # in one series; saves a second selection call
MAX_POINTS_WITHOUT_THREADS = 2**14  # a smaller call ends before a thread would have started
MIN_POINTS_FOR_SPLIT = 2**13  # in one series, for otherwise idle threads to share it
NUMPY_CHUNK_POINTS = 2**16  # a chunk stays in cache through all passes
NUMBA_CHUNK_POINTS = 3 * 2**16  # kernels cache one series at a time, so fewer launches are faster
TENSOR_CHUNK_POINTS = 2**22
STREAMED_CHUNK_POINTS = 2**21  # of host data, for a statistic that takes a few launches
MANY_LAUNCHES_CHUNK_FACTOR = 4  # multiplies that for any other, since each chunk repeats them
MAX_POINTS_FOR_FEW_LAUNCHES = 2**12  # in one series of a plain fit
TRANSFER_SEGMENT_BYTES = 2**24  # of one pinned buffer
COPY_BLOCK_BYTES = 2**21  # that one thread copies to or from a pinned buffer at a time
MAX_COPY_THREADS = 8
GPU_CHUNK_POINTS = 2**27
GPU_BYTES_PER_POINT = 160  # of working memory
MAX_UNCHECKED_MEMORY_FRACTION = 1 / 16  # of a GPU's; a smaller job does not query the free memory
RESIDENT_BYTES_PER_POINT = 256  # of the inputs and cached statistics that a `Fit` keeps on a GPU
MAX_RESIDENT_MEMORY_FRACTION = 0.5  # of a GPU's, for all such fits together
MIN_SLOWDOWN_FOR_FLOAT32 = 8  # float64 slowdown from which a GPU computes float32 data in float32

# The matrix engine. Sizes are in matrix entries.
MAX_ENTRIES_WITHOUT_SEARCH = 2**15  # up to this, evaluating all entries is faster than a search
NUMPY_BLOCK_ENTRIES, DEVICE_BLOCK_ENTRIES = 2**16, 2**23  # built at a time
MAX_NUMPY_CACHED_ENTRIES, MAX_DEVICE_CACHED_ENTRIES = 2**23, 2**26  # cached between passes
POLYNOMIAL_ENTRIES_PER_POINT = 8  # block entries charged for each point of a polynomial fit
MIN_SERIES_FOR_SMOOTHER_ROWS = 24  # to precompute the equivalent kernel's matrix

# The CPU kernels.
MIN_INTERIOR_POINTS = 64  # fewer points are faster to sum directly than with running sums
MAX_ANCHOR_DISTANCE = 0.5  # from target to the origin of t, in radii; halved for a variance
MIN_NEIGHBORS_FOR_SLIDING = 80  # below this, running sums are never faster
MIN_NEIGHBORS_FOR_SLIDING_IF_CACHED = 120  # for a robust fit whose kernel weights stay in cache
MIN_POINTS_FOR_CPU_TREE = 1000  # for the moment tree to sum a window that fails the error bound
MIN_TIE_RATIO_FOR_MERGE = 1.5  # points per distinct x
MIN_SERIES_FOR_WEIGHT_CACHE, MAX_WEIGHT_CACHE_ENTRIES = 6, 2**21
# Running sums are faster than precomputed rows or weights in windows of more points than these.
MAX_WIDTH_FOR_SMOOTHER_ROWS, MAX_WIDTH_FOR_WEIGHT_CACHE = 600, 220
GAUSSIAN_WIDTH_FACTOR = 2  # multiplies those two limits for the Gaussian's series expansion
MAX_CACHED_KERNEL_ENTRIES = 2**18  # kernel weights of one series that stay in cache between passes
MIN_WIDTH_FOR_FFT = 150  # points per window from which two FFTs are faster than direct products
MAX_POINTS_FOR_SORT = 128  # NumPy sorts rows this short faster than a kernel selects from them

# Surfaces on the CPU.
MAX_SURFACE_PAIRS_WITHOUT_JIT = 2**17  # point-target pairs, over all series
SURFACE_CHUNK_POINTS = 2**14
MIN_SURFACE_POINTS_FOR_SPLIT = 1024  # in one of a few surfaces, for threads to share it
# Within these three limits, matrix products are faster for surfaces that share their windows.
MIN_SURFACES_FOR_MATRIX, MIN_SURFACE_FRAC_FOR_MATRIX, MAX_SURFACE_POINTS_FOR_MATRIX = 64, 0.5, 1024
MIN_POINTS_FOR_KDTREE = 128  # to reorder the points by a k-d tree

# The GPU's pass for longer series, variances and one-sided windows.
TILE_FIT_COST = 36  # of one fit from prefix sums, in points of direct summation
MAX_TILE_TARGETS = 512  # halved where the moment tree supplies the interior sums
MAX_PREFIX_SUM_SLOTS = 240  # per tile
SHARED_BYTES_PER_THREAD = 384  # of prefix sums, which sets the number of threads per tile
MIN_NEIGHBORS_FOR_GPU_TREE = 1500  # for a tile's interior sums to come from the moment tree
# The width of a tile in radii, by degree, above which too many targets fail the error bound.
MAX_TILE_RADII = {
    ("float64", "fit"): (2.0, 2.0, 1.3),
    ("float64", "variance"): (1.3, 1.2, 0.7),
    ("float32", "fit"): (0.75, 0.75, 0.45),
    ("float32", "variance"): (0.45, 0.45, 0.3),
}

# The GPU's fit and pass for series that fit in shared memory.
MAX_NEIGHBORS_FOR_DIRECT_SUMS = 32  # wider windows use running sums
MAX_RUN_LENGTH = 13  # consecutive targets that a thread fits from one set of running sums
TILE_RATIO_PER_RADIUS = 0.43  # times MAX_TILE_RADII gives a tile's width in windows
MAX_DIRECT_POINTS_PER_THREAD = 7
MAX_TARGETS_PER_POINT = 16  # more targets are faster with a thread for each
SERIES_BLOCK_SIZE = 64  # threads in a block that several short series share

# Row functions on the GPU.
MAX_FUSED_WIDTH = 2**13  # of one row that a warp reduces; it grows as the root of the row count

# Selection on the GPU. Sizes are in points per row.
MIN_POINTS_FOR_BLOCK_SELECT = 2**12  # for a thread block to share one of a few rows
MIN_POINTS_FOR_MULTIBLOCK_SELECT = 2**17  # for the entire grid to share a row

# Products with the smoother matrix on the GPU.
MAX_BAND_WIDTH = 400  # points in a window, above which the tiled pass is faster
MAX_DENSE_WIDTH = 1600  # points in a series, above which it is faster than cuBLAS
DENSE_COST_RATIO = 0.3  # the time for an entry in cuBLAS, relative to one in the band

# The Gaussian on the GPU.
MIN_POINTS_FOR_GAUSSIAN_GRID = 48  # in a window; direct sums are faster for fewer
MIN_POINTS_FOR_GAUSSIAN_TREE = 1500  # in a window
MIN_GAUSSIAN_BLOCK_TARGETS, MAX_GAUSSIAN_BLOCK_TARGETS = 128, 2048
GAUSSIAN_BLOCKS_PER_MULTIPROCESSOR = 12  # for which the blocks of few series are shortened

# Surfaces on the GPU.
SURFACE_WARPS_PER_MULTIPROCESSOR = 48  # below this, each warp takes a shorter run of targets
# Above these, boxes exclude few points, or most of a thread's moments would spill.
MAX_TREE_PREDICTORS, MAX_TREE_MONOMIALS = 16, 128
# From all three of these, matrix products are faster for surfaces that share their windows.
MIN_SURFACES_FOR_GPU_MATRIX, MIN_SURFACE_FRAC_FOR_GPU_MATRIX = 128, 0.125
MIN_SURFACE_PAIRS_FOR_GPU_MATRIX = 2**29  # pairs of a target and a neighbor, over all series

# STL, bands and span selection on the GPU.
MAX_GRID_PASS_NEIGHBORS = 128  # prefix sums are faster for wider windows
GRID_PASS_SLOTS_PER_THREAD = 4
MAX_SIZE_FOR_DENSE_MATRIX = 1024  # in slots, for a GPU to apply a linear step as a matrix
MIN_SERIES_PER_SLOT = 2  # for a linear decomposition to go through the identity matrix
MIN_SERIES_FOR_INTERPOLATION = 512  # of the quantiles of Student's t
MAX_DFT_BLOCK_SIZE = 256
MAX_STACKED_POINTS = 2**24  # of the copies of a chunk that one pass fits with different spans
MAX_CPU_CACHED_TARGETS, MAX_GPU_CACHED_TARGETS = 2**22, 2**27  # in the windows of several spans
