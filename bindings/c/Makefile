# `make install PREFIX=DIR` builds the library, and installs it with its header and its pkg-config file.

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CARGO_TARGET_DIR ?= ../../target

built := $(CARGO_TARGET_DIR)/$(patsubst dev,debug,$(PROFILE))
prefix := $(abspath $(PREFIX))
root := $(DESTDIR)$(prefix)

.PHONY: build install header

build:
	$(CARGO) build --locked --profile $(PROFILE) --target-dir $(CARGO_TARGET_DIR)

install: build
	install -d $(root)/include $(root)/lib/pkgconfig
	install -m 644 include/oncewire.h $(root)/include
	install -m 644 $(built)/liboncewire_c.a $(root)/lib/liboncewire.a
	install -m 755 $(built)/liboncewire_c.so $(root)/lib/liboncewire.so.0
	ln -sf liboncewire.so.0 $(root)/lib/liboncewire.so
	sed -e 's|@PREFIX@|$(prefix)|' -e "s|@VERSION@|$$($(CARGO) pkgid | sed 's/.*@//')|" \
		oncewire.pc.in >$(root)/lib/pkgconfig/oncewire.pc

# It needs cbindgen.
header:
	cbindgen --quiet --config cbindgen.toml --output include/oncewire.h src/lib.rs
