/* Whole pages with at least 2 MiB of unmapped addresses on each side. These are rows of struct ls_driver. */
#ifndef LS_BACKEND_PAGES_H
#define LS_BACKEND_PAGES_H

#include "backend/driver.h"

int ls_map_cuda_pages(const struct ls_device *device, size_t *size, void **pages);
void ls_unmap_cuda_pages(const struct ls_device *device, void *pages, size_t size);

int ls_map_host_pages(const struct ls_device *device, size_t *size, void **pages);
void ls_unmap_host_pages(const struct ls_device *device, void *pages, size_t size);

#endif
