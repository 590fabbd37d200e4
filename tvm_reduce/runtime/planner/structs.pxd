# The planner's data. Strides and offsets are in bytes, and sets of axes or arrays are bit masks.

from libc.setjmp cimport jmp_buf
from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t

cdef enum:
    MOST_AXES = 64
    MOST_DIMS = MOST_AXES + 1  # with the channels split into groups
    MOST_VIEWS = 20  # arrays of one call
    MOST_ARRAYS = 30  # of one stage, with the fields of a state
    MOST_SCALARS = 4
    MOST_STAGES = 16  # of one routine
    MOST_SLOTS = 512  # arrays of the call and in scratch space, at one time
    NAME_BYTES = 32
    MESSAGE_BYTES = 400
    ARENA_WORDS = 512
    ARENA_BYTES = 8 * ARENA_WORDS
    SMALL_SCRATCH_BYTES = 2048  # are taken from the stack
    FEWEST_REUSED_BYTES = 32 << 20  # of a result that takes the pages of an earlier one
    CACHE_WAYS = 8  # of a second-level cache
    CACHE_WAY_BYTES = 64 << 10
    UNAVAILABLE = 1  # in the place of a kernel that could not be built

    # These follow kernel.py and schedules/space.py.
    OUTER_AXES = 3
    RANK = 6
    ORIGIN_FIELD = 9
    GEOMETRY_FIELDS = 10  # the numbers before the strides
    LONGEST_GEOMETRY = GEOMETRY_FIELDS + RANK * (MOST_ARRAYS + 1)
    MOST_ARGUMENTS = 1 + MOST_ARRAYS + MOST_SCALARS
    TILE_CAPACITY = 1024
    CHAIN = 32
    LONGEST_SHORT_ROW = 12
    FAR = 2
    PATTERNS = 6
    SHORT_VARIANTS = 24  # spread x length
    VARIANTS = 64  # those, then pattern x size x spread x stream

# A dtype is 4 * kind + log2(itemsize), where no kind fits into one before it.
cdef enum:
    BOOL = 0
    UINT8 = 4
    INT8 = 8
    INT64 = 11
    BFLOAT16 = 12  # in the place of a float of one byte
    FLOAT16 = 13
    FLOAT32 = 14
    FLOAT64 = 15
    DTYPES = 16
    SWAPPED = 16  # added for the other byte order
    NO_DATA = 32  # an operand that is left out, a result that nobody wants, or values yet to be fed

cdef enum:
    ELEMENT, OUTPUT, PARAMETER

cdef enum:
    ALONG, CLASSES, CHANNELS, GROUPS

cdef enum:
    SHORT_ROWS, MEDIUM_ROWS, ROWS, LONG_ROWS, COLUMNS, NARROW_COLUMNS

cdef enum:
    LAUNCH, LOOP, CHECK


# What TVM's runtime passes around.

cdef union Payload:
    int64_t integer
    double real
    void* pointer

cdef struct Argument:
    int32_t kind
    uint32_t padding
    Payload value

cdef enum:
    NONE_ARGUMENT = 0
    INTEGER_ARGUMENT = 1
    REAL_ARGUMENT = 3

cdef struct DLTensor:
    char* data
    int32_t device, device_number
    int32_t ndim
    uint8_t code, bits
    int16_t lanes
    int64_t* shape
    int64_t* strides  # in elements
    uint64_t byte_offset

cdef struct Team:
    void* sync
    int32_t shares

ctypedef int (*Kernel)(void*, Argument*, int32_t, Argument*) noexcept nogil
ctypedef int (*Body)(int, Team*, void*) noexcept nogil
ctypedef int (*Launcher)(Body, void*, int) noexcept nogil
ctypedef void (*Wanter)(int64_t) noexcept nogil
ctypedef void* (*Allocator)(size_t) noexcept nogil
ctypedef void (*Releaser)(void*) noexcept nogil


# What is derived from an op's declaration. It holds no pointer but to kernels.

cdef struct Operand:
    char name[NAME_BYTES]
    uint8_t role, dtype
    bint is_index
    bint broadcasts  # against x, by NumPy's rule
    bint has_stand_in
    double stand_in
    int replaces  # the input whose new value this result is, or 0

cdef struct Decisions:
    int16_t rows, vectors, block, tile, prefetch, distance, stream, fixed

cdef struct Link:
    # Another stage of the routine. Its arrays are picked from this one's, then a state's fields.
    int distance
    uint8_t picks[MOST_ARRAYS]

cdef struct Limits:
    int64_t thread_work  # at which a second thread starts to pay
    int64_t cache_bytes  # calls that touch more get the decisions for size "memory"
    int64_t second_pass_bytes  # data that is read twice should still be in the second-level cache
    int64_t part_bytes  # small enough that a conditional pass finds the part in cache
    int64_t smallest_part_bytes
    int64_t most_striped_bytes
    int64_t piece_bytes  # of copies at one time
    int64_t shortest_run  # elements of a piece that lie together
    int64_t spare_bytes  # scratch space for any call, on top of a share of its input
    int64_t float64_blocks  # float64 has no wider type, so only this many are added in a row
    int64_t longest_span  # of flat indices in one kernel, which counts in int32
    int64_t short_row  # the longest that is transposed
    int64_t medium_vectors  # in the longest row that is folded as one block
    int64_t long_row  # from this length on, one row alone keeps the vector units busy
    int64_t wide_vectors  # of columns, from which on several are in flight
    int64_t plane_vectors  # in the longest plane that is treated as more columns
    int64_t folded_columns  # narrow rows are taken side by side until they have so many

cdef struct Stage:
    int number  # in the routine
    int inputs, results
    int arrays  # those, and then the feeder's inputs or the rider's results
    uint8_t dtypes[MOST_ARRAYS]
    uint32_t elements, outputs, parameters  # the arrays of each role
    uint32_t broadcasts  # the parameters that may be as large as x
    int lead  # the first full-size array
    int scalars
    uint8_t scalar_picks[MOST_SCALARS]
    uint32_t integer_scalars
    int sweeps  # passes that always read everything
    bint maps, indexed, writes_twice, adds_float64
    double cost  # per element, in the time that it takes to add up one byte
    int lanes
    int capacity  # outputs in a tile
    uint32_t patterns, short_lengths
    int medium_vectors  # the most that its kernel for medium rows in cache can add up
    uint32_t sized_patterns  # those with decisions of their own for calls out of cache
    int state_bytes
    Link partial, finish, apply
    Link feeder  # computes the lead array, which the call does not have
    Link alone, rider  # run in its place, one after the other on each piece
    Limits limits  # for calls that start with this stage
    Decisions decisions[2 * PATTERNS]
    size_t kernels[VARIANTS]

cdef struct Signature:
    char name[NAME_BYTES]
    int inputs, results
    Operand operands[MOST_ARRAYS]
    int form  # unless the call says otherwise
    int scalars
    uint32_t integer_scalars
    double lowest[MOST_SCALARS]
    bint across  # whether outputs and parameters change places
    int totals  # arrays of outputs that are reduced again, to one number
    int element_bytes  # of all full-size arrays together
    int fewest  # elements per output
    bint has_empty
    bint has_initial  # whether the scalars hold the bits of the result of no elements
    double empty[2][MOST_ARRAYS]  # the results of no elements; those if the first scalar is negative
    Link first  # the stage that the call starts with
    Link guard  # a stage that looks for invalid class indices before that

cdef struct Machine:
    int64_t cores
    size_t copies[2 * DTYPES][DTYPES]  # kernels, from a dtype in either byte order
    size_t want_threads, launch  # the launcher's functions
    size_t allocate, release  # for scratch space


# One call. Later releases pass these two structs to the libraries of bundle format 2, so they, the
# dtype codes and the order of each op's arrays and scalars may change only with that format.

cdef struct View:
    char* data
    int dtype
    int ndim
    int64_t* shape
    int64_t* strides
    int64_t unit  # bytes in a stride of 1

cdef struct Call:
    View views[MOST_VIEWS]  # inputs, then results
    double scalars[MOST_SCALARS]
    uint32_t given  # the results that the caller has brought
    bint is_allocated  # whether the other results have their arrays, too
    int form
    int axis_count  # -1 for all
    bint axis_is_tuple
    int64_t axes[MOST_AXES]
    int64_t option  # keepdims, or the number of groups
    int64_t* whole_shape  # if x is one block of a larger array
    int64_t* corner
    const char* error  # the name of a Python exception
    char message[MESSAGE_BYTES]

ctypedef int (*Entry)(void*, Call*) noexcept nogil

cdef struct Mapping:
    # How an array that the user sees lies on the axes of the call.
    int ndim
    int64_t shape[MOST_DIMS]
    int dims[MOST_DIMS]  # for each axis, or -1


# Planning.

cdef struct Axis:
    int64_t size
    bint reduced
    int64_t position  # how far one step moves the flat index
    int64_t* strides  # for each array; shared, so never changed

cdef struct Array:
    int slot  # which base address it counts from
    int dtype
    int64_t offset

cdef struct Box:
    # Arrays, seen through common axes.
    int rank, count
    Axis* axes  # outermost first, once simplified
    Array* arrays
    int64_t origin  # the flat index of the first element

cdef struct Frame:
    # A box, fitted to the axes that a stage's kernels have.
    Stage* stage
    Box box
    int pattern
    Axis kept, planes, length
    int kept_at, planes_at, length_at  # in the box, or -1
    uint64_t outer
    uint64_t surplus  # reduced axes that the kernel has no place for
    int64_t repeats  # the product of the outer axes
    int64_t size, itemsize
    bint spread  # whether parameters are constant along a vector
    bint is_tiny  # whether it is too small for cuts, tiles or prefetches to matter
    bint out_of_cache, streams
    int64_t threads
    Decisions* decisions

cdef struct Cut:
    uint64_t lifted  # reduced axes that are left to the merge
    int axis  # the one that is cut into parts, or -1
    int64_t length  # steps in a part
    int64_t fold  # elements that a step takes side by side
    bint looped  # whether the parts are launched one by one
    bint parallel  # whether threads share that loop

cdef struct Step:
    int kind
    Step* next
    Step* next_launch
    int64_t threads  # the most that would pay
    int count
    Array* arrays  # a loop has each one's stride as its offset
    # A launch:
    size_t kernel
    Stage* stage  # none for a copy
    int variant  # of a copy: its place in Machine.copies
    bint fixed  # whether the kernel has this geometry compiled in
    int64_t* geometry
    # A loop:
    Step* body
    int64_t turns, position
    int first_own_slot  # from here on, each thread has scratch arrays of its own
    int64_t own_bytes

cdef struct Mark:
    int slots
    int64_t scratch

cdef struct Plan:
    Step* steps
    Step* launches  # in order, from inside loops too
    bint lacks_kernels
    int64_t scratch_bytes
    int most_slots
    Box box  # the whole call
    int64_t elements
    # While planning:
    Call* call
    Signature* signature
    Machine* machine
    Limits* limits
    bint reuses_pages  # whether a large new result does
    int result_dtype  # of new results, or -1 for their own
    uint64_t along, spanned  # the axes that outputs leave out, and that parameters have
    int channel  # the axis that is split into groups, or -1
    int64_t size  # elements per output in the whole call
    int64_t budget  # bytes of scratch space
    bint out_of_cache
    Axis classes  # what a feeder reduces
    Mark used
    int loops
    bint shared  # whether threads already share a loop around this
    Step** end
    Step** end_of_launches
    char* free
    char* limit
    void** chunks
    jmp_buf escape
    double constants[MOST_ARRAYS]
    int64_t arena[ARENA_WORDS]

cdef struct Cursor:
    # Where a running plan is.
    Plan* plan
    char** bases
    int64_t origin

cdef struct SharedLoop:
    Step* loop
    Cursor* cursor
