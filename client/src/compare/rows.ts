import type { Api } from '../api/types.ts'

export type Row = Api['Row']
export const STATUS_GLYPHS: Record<Row['status'], string> = {
  same: '=',
  args: '~',
  result: '≈',
  flip: '!',
  missing: '−',
  added: '+',
}
export const ROW_STATUSES = Object.keys(STATUS_GLYPHS) as Row['status'][]

/** Returns the indexes of the ancestors of the row at `rowIndex`, nearest first. */
export function getAncestorIndexes(rows: Row[], rowIndex: number) {
  const indexes = []
  for (let parent = rows[rowIndex]?.parent; parent != null; parent = rows[parent]?.parent) indexes.push(parent)
  return indexes
}

/** Maps the index of each parent row to the number of its descendants and the number of those that differ. */
export function countNestedCalls(rows: Row[]) {
  const counts = new Map<number, { callCount: number; differenceCount: number }>()
  rows.forEach((row, rowIndex) => {
    for (const parent of getAncestorIndexes(rows, rowIndex)) {
      const { callCount = 0, differenceCount = 0 } = counts.get(parent) ?? {}
      counts.set(parent, { callCount: callCount + 1, differenceCount: differenceCount + Number(row.status !== 'same') })
    }
  })
  return counts
}

/**
 * Returns the indexes of the rows to display, excluding descendants of `collapsedIndexes`. With `onlyDifferences`, an
 * unchanged row is included only if one of its descendants differs.
 */
export function getVisibleIndexes(
  rows: Row[],
  nestedCounts: ReturnType<typeof countNestedCalls>,
  collapsedIndexes: number[],
  onlyDifferences: boolean,
) {
  return [...rows.keys()].filter(
    (rowIndex) =>
      (!onlyDifferences || rows[rowIndex]?.status !== 'same' || nestedCounts.get(rowIndex)?.differenceCount) &&
      !getAncestorIndexes(rows, rowIndex).some((parent) => collapsedIndexes.includes(parent)),
  )
}

/** Returns the index of the next differing row from `fromIndex` in `direction`, wrapping around at either end. */
export function findNextDifference(rows: Row[], fromIndex: number | null, direction: 1 | -1) {
  const differenceIndexes = [...rows.keys()].filter((rowIndex) => rows[rowIndex]?.status !== 'same')
  if (direction === 1) return differenceIndexes.find((rowIndex) => rowIndex > (fromIndex ?? -1)) ?? differenceIndexes[0]
  return differenceIndexes.findLast((rowIndex) => rowIndex < (fromIndex ?? 0)) ?? differenceIndexes.at(-1)
}

const LONG_DIRECTORY_PATTERN = /(?<=^|[\s="'])(?!\w+:\/\/)[\w<>~./\\:@-]{30,}(?=[/\\][^\s/\\…]+(?:\s|$))/g

/**
 * Replaces long directory prefixes in `text` with an ellipsis. A table cell is truncated at the end, which would
 * otherwise hide the file name.
 */
export const shortenPaths = (text: string) => text.replace(LONG_DIRECTORY_PATTERN, '…')
