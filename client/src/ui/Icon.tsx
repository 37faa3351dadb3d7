const PATHS = {
  flask: 'M5.5 2h5M6.5 2v4.2L2.9 12.5a1 1 0 0 0 .9 1.5h8.4a1 1 0 0 0 .9-1.5L9.5 6.2V2M4.5 10h7',
  record: 'M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2M8 6.5a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3',
  play: 'M5 3v10l8-5z',
  swap: 'M2.5 5.5h11l-3-3M13.5 10.5h-11l3 3',
  trash: 'M2.5 4h11M6 4V2.5h4V4M4 4l.5 9.5h7L12 4M6.7 6.5V11M9.3 6.5V11',
  move: 'M2 8h8M7 5l3 3-3 3M9.5 2.5h4v11h-4',
  open: 'M7 3H3v10h10V9M9.5 2.5h4v4M13.5 2.5l-6 6',
  download: 'M8 2v8M5 7l3 3 3-3M3 11v2.5h10V11',
  checks: 'M2 4.5l1.5 1.5L6 3.5M2 11l1.5 1.5L6 10M8.5 5H14M8.5 11.5H14',
  plus: 'M8 3v10M3 8h10',
  close: 'M4 4l8 8M12 4l-8 8',
  up: 'M4 10l4-4 4 4',
  down: 'M4 6l4 4 4-4',
  right: 'M6 4l4 4-4 4',
}

export type IconName = keyof typeof PATHS

/** The decorative SVG icon `name`. `size` is in pixels. */
export function Icon({ name, size = 14 }: { name: IconName; size?: number }) {
  return (
    <svg width={size} height={size} viewBox="0 0 16 16" aria-hidden="true" style={{ flex: 'none' }}>
      <path
        d={PATHS[name]}
        fill="none"
        stroke="currentColor"
        strokeWidth="1.2"
        strokeLinecap="round"
        strokeLinejoin="round"
      />
    </svg>
  )
}
