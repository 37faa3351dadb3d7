import { useQuery } from '@tanstack/react-query'
import type { Api } from '../api/types.ts'
import { t } from '../locale/index.ts'
import { Collapsible } from '../ui/Collapsible.tsx'
import { Diff } from '../ui/Diff.tsx'
import { QueryResult } from '../ui/Notice.tsx'
import { IncrementalList } from '../ui/Pagination.tsx'
import type { DetailSource } from './source.ts'

const MAX_EXPANDED_FILES = 3

/** The `files` that differ between the runs. Each diff is loaded from `source` when it is expanded. */
export function FileDifferences({ files, source }: { files: Api['Comparison']['files']; source: DetailSource }) {
  return (
    <section className="card" aria-label={t('files.title')}>
      <header className="flex-row">
        <h3>{t('files.title')}</h3>
        <span className="muted">
          {!files ? t('files.unknown') : files.length ? t('files.differ', { n: files.length }) : t('same')}
        </span>
      </header>
      <IncrementalList items={files ?? []} batchSize={30}>
        {(file) => (
          <Collapsible
            key={file.path}
            defaultOpen={(files?.length ?? 0) <= MAX_EXPANDED_FILES}
            summary={<FileHeading file={file} />}
          >
            <FileDiff path={file.path} source={source} />
          </Collapsible>
        )}
      </IncrementalList>
    </section>
  )
}

function FileHeading({ file: { path, kind, byA, byB } }: { file: Api['FileDifference'] }) {
  return (
    <>
      <code className="grow">{path}</code>
      {byA && <span className="tag">{t(`files.${byA}`, { side: 'A' })}</span>}
      {byB && <span className="tag">{t(`files.${byB}`, { side: 'B' })}</span>}
      {!byA && !byB && (
        <span className="tag">
          {t(`presence.${kind}`)} · {t('files.inStartState')}
        </span>
      )}
    </>
  )
}

function FileDiff({ path, source }: { path: string; source: DetailSource }) {
  const query = useQuery({ queryKey: [...source.queryKey, 'file', path], queryFn: () => source.fetchFile(path) })
  return (
    <QueryResult query={query}>
      {(file) =>
        file?.diff ? (
          <Diff diff={file.diff} />
        ) : (
          <p className="muted">
            {file?.problem
              ? t(`files.${file.problem}`, { a: file.sizeA ?? '—', b: file.sizeB ?? '—' })
              : t('report.omitted')}
          </p>
        )
      }
    </QueryResult>
  )
}
