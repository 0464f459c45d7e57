#include "textflag.h"

// VPMADDWD by ones adds neighbouring words into 32-bit lanes, but takes them as
// signed. Flipping each top bit first takes 32768 off every word, which is put back
// at the end.

// func sumAVX2(b []byte) uint64
TEXT ·sumAVX2(SB), NOSPLIT, $0-32
	MOVQ     b_base+0(FP), SI
	MOVQ     b_len+8(FP), CX
	LEAQ     (SI)(CX*1), DI
	VPCMPEQW Y4, Y4, Y4
	VPSLLW   $15, Y4, Y5 // top bits
	VPSRLW   $15, Y4, Y4 // ones
	VPXOR    Y0, Y0, Y0
	VPXOR    Y1, Y1, Y1

	PCALIGN $64

block:
	VPXOR    (SI), Y5, Y2
	VPXOR    32(SI), Y5, Y3
	VPMADDWD Y4, Y2, Y2
	VPMADDWD Y4, Y3, Y3
	VPADDD   Y2, Y0, Y0
	VPADDD   Y3, Y1, Y1
	ADDQ     $64, SI
	CMPQ     SI, DI
	JB       block

	// Gather the sixteen lanes, widening them before they can overflow.
	VPADDD       Y1, Y0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPADDD       X1, X0, X0
	VPMOVSXDQ    X0, Y0
	VEXTRACTI128 $1, Y0, X1
	VPADDQ       X1, X0, X0
	VMOVQ        X0, AX
	VPEXTRQ      $1, X0, BX
	VZEROUPPER
	ADDQ         BX, AX
	SHLQ         $14, CX // 32768 for every two bytes
	ADDQ         CX, AX
	MOVQ         AX, ret+24(FP)
	RET
