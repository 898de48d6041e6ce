# Adds the pseudo-TA to OP-TEE's build, from core/pta/grt. The folders replayer, sodium and zstd lie beside this file.
incdirs-y += replayer

srcs-y += pta.c qemu_board.c libraries.c
srcs-y += $(patsubst $(sub-dir)/%,%,$(wildcard $(sub-dir)/replayer/*.c))

sodium := crypto_core/ed25519/ref10/ed25519_ref10.c crypto_hash/sha512/cp/hash_sha512_cp.c \
	crypto_sign/ed25519/ref10/open.c crypto_sign/ed25519/ref10/sign.c crypto_verify/sodium/verify.c
sodium-flags := -w -DCONFIGURED -DHAVE_TI_MODE -DNATIVE_LITTLE_ENDIAN
srcs-y += $(addprefix sodium/,$(sodium))
$(foreach file,$(sodium),$(eval cflags-sodium/$(file)-y += $(sodium-flags)))
incdirs-y += sodium/include/sodium

zstd := common/entropy_common.c common/error_private.c common/fse_decompress.c common/xxhash.c common/zstd_common.c \
	decompress/huf_decompress.c decompress/zstd_ddict.c decompress/zstd_decompress.c decompress/zstd_decompress_block.c
zstd-flags := -w -DZSTD_NO_INTRINSICS -DZSTD_LEGACY_SUPPORT=0 -DZSTD_TRACE=0 -DZSTD_STRIP_ERROR_STRINGS \
	-DHUF_FORCE_DECOMPRESS_X1 -DZSTD_FORCE_DECOMPRESS_SEQUENCES_SHORT -DZSTD_NO_INLINE
srcs-y += $(addprefix zstd/,$(zstd))
$(foreach file,$(zstd),$(eval cflags-zstd/$(file)-y += $(zstd-flags)))
incdirs-y += zstd
