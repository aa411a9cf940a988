#include "textflag.h"

// func toAlignment(p *byte) int
TEXT ·toAlignment(SB), NOSPLIT, $0-16
	MOVQ p+0(FP), AX
	NEGQ AX
	ANDQ $63, AX
	MOVQ AX, ret+8(FP)
	RET

// func streamLines(dst, src, ahead *byte, n int)
TEXT ·streamLines(SB), NOSPLIT, $0-32
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ ahead+16(FP), DX
	MOVQ n+24(FP), CX
	XORQ AX, AX
	PCALIGN $32

line:
	PREFETCHT0 (DX)(AX*1)
	VMOVDQU    (SI)(AX*1), Y0
	VMOVDQU    32(SI)(AX*1), Y1
	VMOVNTDQ   Y0, (DI)(AX*1)
	VMOVNTDQ   Y1, 32(DI)(AX*1)
	ADDQ       $64, AX
	CMPQ       AX, CX
	JB         line
	VZEROUPPER
	RET

// func fence()
TEXT ·fence(SB), NOSPLIT, $0-0
	SFENCE
	RET

// func relax()
TEXT ·relax(SB), NOSPLIT, $0-0
	PAUSE
	RET
