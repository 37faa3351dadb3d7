import type { Api } from '../api/types.ts'

/**
 * Loads the details of a comparison from the server or from a report's embedded data. `null` means that the detail was
 * omitted.
 */
export type DetailSource = {
  queryKey: string[]
  fetchRow(rowIndex: number, raw: boolean): Promise<Api['RowDetail'] | null>
  fetchFile(path: string): Promise<Api['FileDiff'] | null>
  hasRaw: boolean
  onReplayFrom?(callId: string): void
}
