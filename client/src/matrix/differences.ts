import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'

export type Differences = NonNullable<Api['MatrixCell']['differences']>

/** Formats the `differences` between a part of a cell and the runs that the cell counts. */
export const formatDifferences = (differences: Differences = []) =>
  differences.map((condition) => t(`condition.${condition}`)).join(' · ')
