python3 -B -c 'from calc import add_numbers; assert add_numbers(2, 3) == 5'
