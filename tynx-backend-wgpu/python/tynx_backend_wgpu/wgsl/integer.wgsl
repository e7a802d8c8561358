// 64-bit integers are vec2<u32>, low word first, so that they need nothing of the adapter.

fn add64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = a.x + b.x;
    return vec2(low, a.y + b.y + u32(low < a.x));
}

fn sub64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn negate64_if(a: vec2<u32>, condition: bool) -> vec2<u32> {
    return select(a, sub64(vec2(0u), a), condition);
}

fn is_negative64(a: vec2<u32>) -> bool {
    return a.y >= 0x80000000u;
}

fn abs64(a: vec2<u32>) -> vec2<u32> {
    return negate64_if(a, is_negative64(a));
}

fn mul_wide(a: u32, b: u32) -> vec2<u32> {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return vec2(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

fn mul64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return mul_wide(a.x, b.x) + vec2(0u, a.x * b.y + a.y * b.x);
}

fn less_uint64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn less_int64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return less_uint64(a ^ vec2(0u, 0x80000000u), b ^ vec2(0u, 0x80000000u));
}

fn shift_left64(a: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
    let n = count.x & 31u;
    let moved = vec2(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    let kept = select(moved, vec2(0u, moved.x), count.x >= 32u);
    return select(vec2(0u), kept, (count.y == 0u) & (count.x < 64u));
}

fn shift_right_uint64(a: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
    let n = count.x & 31u;
    let moved = vec2((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
    let kept = select(moved, vec2(moved.y, 0u), count.x >= 32u);
    return select(vec2(0u), kept, (count.y == 0u) & (count.x < 64u));
}

fn shift_right_int64(a: vec2<u32>, count: vec2<u32>) -> vec2<u32> {
    let flip = vec2(0u - (a.y >> 31u));
    return shift_right_uint64(a ^ flip, count) ^ flip;
}

// The quotient, then the remainder. `b` is not zero.
fn divide64(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
    if ((a.y | b.y) == 0u) {
        return vec4(a.x / b.x, 0u, a.x % b.x, 0u);
    }
    var quotient = a;
    var rest = vec2(0u);
    for (var bit = 0u; bit < 64u; bit++) {
        let carry = is_negative64(rest);
        rest = add64(rest, rest) | vec2(quotient.y >> 31u, 0u);
        quotient = add64(quotient, quotient);
        if (carry | !less_uint64(rest, b)) {
            rest = sub64(rest, b);
            quotient.x |= 1u;
        }
    }
    return vec4(quotient, rest);
}

fn div_int64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return negate64_if(divide64(abs64(a), abs64(b)).xy, is_negative64(a ^ b));
}

fn rem_int64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return negate64_if(divide64(abs64(a), abs64(b)).zw, is_negative64(a));
}

// Vulkan leaves signed division of negative numbers undefined, so these divide magnitudes.
fn magnitude(a: i32) -> u32 {
    return select(bitcast<u32>(a), 0u - bitcast<u32>(a), a < 0);
}

fn div_int32(a: i32, b: i32) -> i32 {
    let quotient = magnitude(a) / magnitude(b);
    return bitcast<i32>(select(quotient, 0u - quotient, (a ^ b) < 0));
}

fn rem_int32(a: i32, b: i32) -> i32 {
    let rest = magnitude(a) % magnitude(b);
    return bitcast<i32>(select(rest, 0u - rest, a < 0));
}

fn f32_from_uint64(a: vec2<u32>) -> f32 {
    // Keeping the lost bits as one sticky bit makes the conversion round only once.
    let lost = select(0u, firstLeadingBit(a.y) + 1u, a.y != 0u);
    let top = shift_right_uint64(a, vec2(lost, 0u));
    let sticky = u32(any(shift_left64(top, vec2(lost, 0u)) != a));
    return f32(top.x | sticky) * bitcast<f32>((127u + lost) << 23u);
}

fn f32_from_int64(a: vec2<u32>) -> f32 {
    let size = f32_from_uint64(abs64(a));
    return select(size, -size, is_negative64(a));
}

// Each int is four signed bytes.
fn dot_bytes(x: i32, y: vec4<i32>) -> vec4<i32> {
    let a = bitcast<u32>(x);
    let b = bitcast<vec4<u32>>(y);
    return vec4(dot4I8Packed(a, b.x), dot4I8Packed(a, b.y), dot4I8Packed(a, b.z), dot4I8Packed(a, b.w));
}

// Records the first failed check of a run.
fn report(failed: bool, site: u32, value: vec2<u32>) -> bool {
    if (failed) {
        if (atomicExchange(&faults[0], 1u) == 0u) {
            atomicStore(&faults[1], site);
            atomicStore(&faults[2], value.x);
            atomicStore(&faults[3], value.y);
        }
    }
    return failed;
}

fn has_failed() -> bool {
    return atomicLoad(&faults[0]) != 0u;
}

fn mix_words(words: vec2<u32>, turn: u32) -> vec2<u32> {
    let sum = words.x + words.y;
    return vec2(sum, ((words.y << turn) | (words.y >> (32u - turn))) ^ sum);
}

fn four_rounds(words: vec2<u32>, turns: vec4<u32>) -> vec2<u32> {
    return mix_words(mix_words(mix_words(mix_words(words, turns.x), turns.y), turns.z), turns.w);
}

fn threefry(key: vec2<u32>, counter: vec2<u32>) -> u32 {
    let odd = vec4(13u, 15u, 26u, 6u);
    let even = vec4(17u, 29u, 16u, 24u);
    let third = key.x ^ key.y ^ 0x1bd11bdau;
    var words = four_rounds(counter + key, odd) + vec2(key.y, third + 1u);
    words = four_rounds(words, even) + vec2(third, key.x + 2u);
    words = four_rounds(words, odd) + vec2(key.x, key.y + 3u);
    words = four_rounds(words, even) + vec2(key.y, third + 4u);
    return four_rounds(words, odd).x + third;
}
