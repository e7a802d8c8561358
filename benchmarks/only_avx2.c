/* Hides AVX-512, and AVX-VNNI unless KEEP_VNNI is set, from every runtime in a Linux process.
 * It needs the CPU flag `cpuid_fault`: the instruction then traps, and is answered here.
 *
 *     cc -shared -fPIC benchmarks/only_avx2.c -o out/only_avx2.so
 *     LD_PRELOAD=$PWD/out/only_avx2.so python -m benchmarks --skip openvino '*-qdq' 'minilm-int?'
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

/* The bits of AVX-512 and AMX in leaf 7, and of AVX-VNNI and AVX-512 BF16 in its second part. */
static const unsigned WIDE_EBX = 0xDC230000, WIDE_ECX = 0x5842, WIDE_EDX = 0x0380010C;
static const unsigned VNNI = 0x10, BF16 = 0x20;
static unsigned hidden;

static void answer(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *instruction = (const unsigned char *)registers[REG_RIP];
    if (instruction[0] != 0x0F || instruction[1] != 0xA2) {
        signal(number, SIG_DFL);
        return;
    }
    unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, part, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && part == 0) b &= ~WIDE_EBX, c &= ~WIDE_ECX, d &= ~WIDE_EDX;
    if (leaf == 7 && part == 1) a &= ~hidden, d = 0;
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    hidden = getenv("KEEP_VNNI") ? BF16 : BF16 | VNNI;
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, NULL);
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("cannot trap CPUID");
        exit(1);
    }
}
