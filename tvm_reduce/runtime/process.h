/* What Linux knows of this process. An exported library has no Python to ask it. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef SYSTEM_ROOT /* The tests give it a folder of their own. */
#define SYSTEM_ROOT ""
#endif

enum { TEXT_BYTES = 4096 };

/* Empty if the file cannot be read. */
static char* read_text(char* text, const char* folder, const char* inner, const char* name) {
  char path[2 * TEXT_BYTES];
  snprintf(path, sizeof path, SYSTEM_ROOT "%s%s/%s", folder, inner, name);
  FILE* file = fopen(path, "re");
  text[file ? fread(text, 1, TEXT_BYTES - 1, file) : 0] = 0;
  if (file) fclose(file);
  return text;
}

/* The fork may have come before this library was loaded. */
static int was_forked(void) {
  const unsigned forked_without_exec = 0x40;
  char text[TEXT_BYTES], *name_end = strrchr(read_text(text, "/proc/self", "", "stat"), ')');
  unsigned flags = 0;
  if (name_end) sscanf(name_end, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return (flags & forked_without_exec) != 0;
}

/* Rounded up. Version 2 of cgroups has one file for the quota and its period, and version 1 two. */
static long cores_of_group(const char* group) {
  char text[TEXT_BYTES];
  long quota, period;
  if (sscanf(read_text(text, "/sys/fs/cgroup", group, "cpu.max"), "%ld %ld", &quota, &period) < 2) {
    quota = atol(read_text(text, "/sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us"));
    period = atol(read_text(text, "/sys/fs/cgroup/cpu", group, "cpu.cfs_period_us"));
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

/* The least of the group and all above it. A container may see its own group as the topmost. */
static int cores_in_quota(void) {
  char text[TEXT_BYTES], *rest = read_text(text, "/proc/self", "", "cgroup"), *line;
  long cores = INT_MAX;
  while ((line = strsep(&rest, "\n"))) {
    strsep(&line, ":");
    const char* controllers = strsep(&line, ":");
    if (!line || (*controllers && (!strstr(controllers, "cpu") || strstr(controllers, "cpuset"))))
      continue;
    for (char* end = strchr(line, 0); end; end = strrchr(line, '/')) {
      *end = 0;
      const long own = cores_of_group(line);
      cores = own < cores ? own : cores;
    }
  }
  return cores;
}
