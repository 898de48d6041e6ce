#pragma once

#define _IOC_WRITE 1u
#define _IOC_READ 2u

#define _IOC(direction, kind, number, size) \
	((direction) << 30 | (unsigned int)(size) << 16 | (kind) << 8 | (number))
#define _IOR(kind, number, type) _IOC(_IOC_READ, kind, number, sizeof(type))
#define _IOW(kind, number, type) _IOC(_IOC_WRITE, kind, number, sizeof(type))
#define _IOWR(kind, number, type) _IOC(_IOC_READ | _IOC_WRITE, kind, number, sizeof(type))
#define _IOC_SIZE(command) ((command) >> 16 & 0x3fff)
