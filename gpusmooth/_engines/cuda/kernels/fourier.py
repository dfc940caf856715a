"""The kernel of `RowOps.compute_dft`, in which a thread block transforms one row in shared memory.

The J real values and their J zeros of padding are packed into J complex values. A radix-2 FFT
leaves their transform in bit-reversed order, from which the real row's transform is separated.
"""

from ...kernels.intrinsics import OutReals, Reals
from .intrinsics import (
    LOG2_WARP_SIZE,
    get_block_index,
    get_block_size,
    get_thread_index,
    get_width,
    jit,
    value_dtype,
)


def get_padded_index(index: int) -> int:
    """Return the shared-memory offset of `index`, padded to avoid bank conflicts."""
    return index + (index >> LOG2_WARP_SIZE)


def reverse_bits(index: int, bit_count: int) -> int:
    """Return the lowest `bit_count` bits of `index` in reverse order. `bit_count` is at most 16."""
    index = ((index & 0x5555) << 1) | ((index >> 1) & 0x5555)
    index = ((index & 0x3333) << 2) | ((index >> 2) & 0x3333)
    index = ((index & 0x0F0F) << 4) | ((index >> 4) & 0x0F0F)
    return (((index & 0x00FF) << 8) | (index >> 8)) >> (16 - bit_count)


def compute_dft_kernel(
    values: Reals,  # (B, J), where J is 2 ** `bit_count` and at least 2
    bit_count: int,
    twiddles: Reals,  # (2, 2 × J): the cosine and the sine of πk / J
    butterfly_twiddles: Reals,  # (2, J / 2): those of 2πk / J, in bit-reversed order
    real_parts: OutReals,  # (B, frequency count)
    imaginary_parts: OutReals,
) -> None:
    """Transform the row of this block."""
    data, row, width = jit.shared_memory(value_dtype, None), get_block_index(), get_width(values)
    offset = get_padded_index(width)  # from a real part to its imaginary part
    # The first stage of butterflies only copies the values to the zero half.
    for j in range(get_thread_index(), width, get_block_size()):
        value, part_offset = values[row][j], (j & 1) * offset
        data[get_padded_index(j >> 1) + part_offset] = value
        data[get_padded_index((j + width) >> 1) + part_offset] = value
    jit.syncthreads()
    for stage in range(1, bit_count):
        shift = bit_count - 1 - stage
        for i in range(get_thread_index(), width >> 1, get_block_size()):
            group = i >> shift
            first = get_padded_index(i + (group << shift))
            second = get_padded_index(i + ((group + 1) << shift))
            cosine, sine = butterfly_twiddles[0][group], butterfly_twiddles[1][group]
            first_real, first_imaginary = data[first], data[first + offset]
            real = cosine * data[second] - sine * data[second + offset]
            imaginary = sine * data[second] + cosine * data[second + offset]
            data[first], data[first + offset] = first_real + real, first_imaginary + imaginary
            data[second], data[second + offset] = first_real - real, first_imaginary - imaginary
        jit.syncthreads()
    for k in range(get_thread_index(), get_width(real_parts), get_block_size()):
        direct = get_padded_index(reverse_bits(k & (width - 1), bit_count))
        mirrored = get_padded_index(reverse_bits(-k & (width - 1), bit_count))
        # These are twice the transforms of the even and of the odd columns.
        even_real, odd_imaginary = data[direct] + data[mirrored], data[mirrored] - data[direct]
        even_imaginary = data[direct + offset] - data[mirrored + offset]
        odd_real = data[direct + offset] + data[mirrored + offset]
        cosine, sine = twiddles[0][k], twiddles[1][k]
        real_parts[row][k] = 0.5 * (even_real + cosine * odd_real - sine * odd_imaginary)
        imaginary_parts[row][k] = 0.5 * (even_imaginary + sine * odd_real + cosine * odd_imaginary)
